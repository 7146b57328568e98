# The programs that the tests in this folder run, built against an installed core.
cmake_minimum_required(VERSION 3.24)
project(commlib_tests LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CORE "${CMAKE_CURRENT_SOURCE_DIR}/../../core")

find_package(commlib REQUIRED)
find_package(Threads REQUIRED)
include("${CORE}/cmake/openssl.cmake")

add_library(ranks OBJECT ranks.cpp)
target_link_libraries(ranks PUBLIC commlib::commlib Threads::Threads)
add_executable(scenarios calls.cpp messages.cpp failures.cpp mapped.cpp)
target_link_libraries(scenarios PRIVATE ranks)

# These replace operator new and clock_gettime, which the sanitizers need for themselves.
add_executable(injected_faults allocations.cpp pauses.cpp)
set_target_properties(injected_faults PROPERTIES ENABLE_EXPORTS ON)
target_link_libraries(injected_faults PRIVATE ranks)

include(CheckTypeSize)
check_type_size(_Float16 float16_size LANGUAGE CXX)
if(float16_size)
  add_subdirectory(../cuda/double double)
  add_executable(device_scenarios devices.cpp)
  target_link_libraries(device_scenarios PRIVATE ranks double)
endif()

add_executable(create create.c)
target_link_libraries(create PRIVATE commlib::commlib)

foreach(flaw IN ITEMS WRONG_ABI NO_ENTRY NO_TABLE FAILING_PROBE)
  add_library(${flaw} MODULE plugin.c)
  target_compile_definitions(${flaw} PRIVATE ${flaw})
  target_include_directories(${flaw} PRIVATE "${CORE}/include")
endforeach()

# The library does not export its parsers. One translation unit with little optimisation is quick.
set(parsers base/error base/fd base/notifier base/recycling control/connection control/memory_links
  control/frames control/gossip
  control/handshake control/shared_connection control/socket control/connection_manager
  tls/keys tls/openssl tls/session transport/channel)
list(TRANSFORM parsers REPLACE ".+" "${CORE}/\\0.cpp")
add_executable(fuzz_parsers
  fuzz/control.cpp fuzz/data.cpp fuzz/handshake.cpp fuzz/main.cpp fuzz/records.cpp fuzz/shared.cpp
  ${parsers})
target_include_directories(fuzz_parsers PRIVATE "${CORE}" "${CORE}/include")
target_link_libraries(fuzz_parsers PRIVATE OpenSSL::ssl OpenSSL::crypto Threads::Threads)
target_compile_options(fuzz_parsers PRIVATE -Og)
set_target_properties(fuzz_parsers PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
