find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core STABLE_ABI NOMINSIZE
  arguments.cpp codecs.cpp collectives.cpp communicator.cpp completions.cpp errors.cpp log.cpp messages.cpp
  method.cpp module.cpp numpy_layout.cpp promotion.cpp record.cpp request.cpp result.cpp tensor.cpp
  torch_calls.cpp torch_tensor.cpp)
# One translation unit, so that the whole path of a call can be inlined.
set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(_core PRIVATE -Wall -Wextra -fno-plt)
target_link_libraries(_core PRIVATE commlib::commlib)
if(COMMLIB_USE_INSTALLED_CORE)
  set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
else()
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN")
  # A conda compiler puts its environment's lib/ first, where another libcommlib may be.
  target_link_options(_core BEFORE PRIVATE "LINKER:-rpath,$ORIGIN")
endif()
install(TARGETS _core LIBRARY DESTINATION commlib)
