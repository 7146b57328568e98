find_package(Threads REQUIRED)
include(cmake/openssl.cmake)

add_library(commlib SHARED
  api/calls.cpp api/fusion.cpp api/library.cpp api/lifecycle.cpp api/memory.cpp api/tls.cpp
  api/requests.cpp base/dtype.cpp
  base/notifier.cpp base/error.cpp base/fd.cpp base/host.cpp base/cma.cpp base/recycling.cpp
  base/text.cpp base/view.cpp
  api/codecs.cpp codecs/baseline.cpp codecs/codec.cpp codecs/sparse.cpp
  collectives/agreement.cpp collectives/algorithms.cpp collectives/call.cpp
  collectives/device_backend.cpp collectives/device_messages.cpp
  collectives/doubling_exchange.cpp collectives/envelope.cpp collectives/halving.cpp
  collectives/matcher.cpp collectives/scan.cpp
  collectives/mapped_messages.cpp collectives/mapped_tensors.cpp
  collectives/messages.cpp collectives/overflow.cpp collectives/point_to_point.cpp
  collectives/ring.cpp collectives/round.cpp collectives/topology.cpp collectives/tuning.cpp
  control/connection.cpp control/gossip.cpp control/handshake.cpp control/network.cpp
  control/network_choice.cpp control/node.cpp control/job_info.cpp control/socket.cpp
  control/status_server.cpp control/frames.cpp control/failure_detector.cpp control/connection_manager.cpp
  control/membership_consensus.cpp control/tcp_stall_monitor.cpp
  control/device_network.cpp control/nccl_choice.cpp
  control/memory_links.cpp control/multiplexer.cpp control/shared_connection.cpp
  device/launch_order.cpp device/plugin.cpp device/comm.cpp device/work.cpp
  engine/communicator.cpp engine/driver.cpp engine/engine.cpp engine/routes.cpp engine/fault_monitor.cpp
  engine/record.cpp engine/record_json.cpp engine/shrink_protocol.cpp
  kernels/dispatch.cpp kernels/portable.cpp
  memory/arena.cpp memory/eligibility.cpp memory/pages.cpp memory/peer_access.cpp
  memory/peer_mappings.cpp memory/region.cpp memory/registry.cpp
  plugins/loader.cpp
  shm/backend.cpp shm/exchange.cpp shm/direct.cpp shm/direct_trial.cpp shm/mapping.cpp
  tls/keys.cpp tls/openssl.cpp tls/session.cpp
  transport/channel.cpp transport/link_transport.cpp transport/plugin_transport.cpp
  transport/ring_link.cpp transport/striped_transport.cpp transport/tcp_link.cpp)
add_library(commlib::commlib ALIAS commlib)

# Only these files may use wider instructions; kernels/dispatch.cpp asks the processor first.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(vector_kernels kernels/avx2.cpp kernels/avx512.cpp codecs/avx2.cpp codecs/avx512.cpp)
  set_source_files_properties(kernels/avx2.cpp codecs/avx2.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(kernels/avx512.cpp codecs/avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(vector_kernels kernels/neon.cpp)
endif()
target_sources(commlib PRIVATE ${vector_kernels})

# One translation unit compiles faster, and lets the whole path of a small call be inlined.
set_target_properties(commlib PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(${vector_kernels} kernels/portable.cpp codecs/baseline.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)

target_include_directories(commlib
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(commlib PRIVATE COMMLIB_VERSION="${PROJECT_VERSION}")
# A fused multiply-add would make a complex product depend on the processor.
target_compile_options(commlib PRIVATE -Wall -Wextra -ffp-contract=off -fno-plt)
# GCC takes the local types of a unity build's coroutines for a mistake in a header.
target_compile_options(commlib PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
target_link_libraries(commlib PRIVATE OpenSSL::ssl OpenSSL::crypto Threads::Threads ${CMAKE_DL_LIBS})
if(static_openssl)
  # exports.map hides this copy, so it and the one of Python's own modules never call each other.
  target_compile_definitions(commlib PRIVATE COMMLIB_STATIC_OPENSSL)
elseif(named_libraries OR NOT SKBUILD)
  # A process has one shared OpenSSL. A build by pip takes that of its Python, whose own modules may
  # need it, unless the user has named another.
  set_target_properties(commlib PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
target_link_options(commlib PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/cmake/exports.map" LINKER:--no-undefined)
set_target_properties(commlib PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

if(SKBUILD)
  set(library_dir commlib)
else()
  set(library_dir ${CMAKE_INSTALL_LIBDIR})
endif()
include(cmake/plugins.cmake)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME core)
if(SKBUILD)
  # A wheel cannot hold the links of a versioned library.
  install(TARGETS commlib LIBRARY DESTINATION ${library_dir})
  return()
endif()

include(CMakePackageConfigHelpers)
set_target_properties(commlib PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
install(TARGETS commlib EXPORT commlib)
install(DIRECTORY include/commlib TYPE INCLUDE)
set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/commlib)
install(EXPORT commlib FILE commlibConfig.cmake NAMESPACE commlib:: DESTINATION ${config_dir})
write_basic_package_version_file(commlibConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/commlibConfigVersion.cmake DESTINATION ${config_dir})
