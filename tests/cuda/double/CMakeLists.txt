# The CUDA plugin's own sources, kernels included, built against a double of CUDA and NCCL.
cmake_minimum_required(VERSION 3.24)
project(commlib_cuda_double LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CORE "${CMAKE_CURRENT_SOURCE_DIR}/../../../core")
find_package(Threads REQUIRED)
add_compile_options(-O1 -ffp-contract=off -fno-strict-aliasing)
# A kernel's misaligned access is fatal on a GPU.
add_compile_options(-fsanitize=alignment -fsanitize-undefined-trap-on-error)

add_library(double SHARED driver.cpp memory.cpp nccl.cpp streams.cpp)
target_include_directories(double PUBLIC include)
target_link_libraries(double PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

include("${CORE}/plugins/cuda/sources.cmake")
list(TRANSFORM cuda_plugin_sources PREPEND "${CORE}/plugins/cuda/")
add_library(commlib-cuda MODULE ${cuda_plugin_sources})
set_source_files_properties("${CORE}/plugins/cuda/kernels.cu" PROPERTIES LANGUAGE CXX)
target_include_directories(commlib-cuda PRIVATE "${CORE}/include")
target_compile_definitions(commlib-cuda PRIVATE COMMLIB_MACHINE_CODE="80" COMMLIB_PTX="")
target_link_libraries(commlib-cuda PRIVATE double)
set_target_properties(double commlib-cuda PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

if(CORE_LIBRARY)
  add_library(commlib SHARED IMPORTED)
  set_target_properties(commlib PROPERTIES
    IMPORTED_LOCATION "${CORE_LIBRARY}" INTERFACE_INCLUDE_DIRECTORIES "${CORE}/include")
  include("${CORE}/plugins/cuda/net/library.cmake")
  commlib_add_nccl_net()
endif()
