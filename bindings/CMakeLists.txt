find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core STABLE_ABI NOMINSIZE
  arguments.cpp codecs.cpp collectives.cpp communicator.cpp completions.cpp errors.cpp log.cpp messages.cpp
  method.cpp module.cpp numpy_layout.cpp promotion.cpp record.cpp request.cpp result.cpp tensor.cpp
  torch_calls.cpp torch_tensor.cpp)
# The handler that XLA calls for commlib.jax's collectives.
nanobind_add_module(_xla_ffi STABLE_ABI NOMINSIZE
  errors.cpp xla_ffi/handler.cpp xla_ffi/module.cpp xla_ffi/round.cpp xla_ffi/transfer.cpp)
# The functions of MPI that XLA calls for commlib.jax.distributed.
nanobind_add_module(_xla_mpi STABLE_ABI NOMINSIZE
  xla_mpi/job.cpp xla_mpi/module.cpp xla_mpi/mpi_abi.cpp)

foreach(module _core _xla_ffi _xla_mpi)
  # One translation unit, so that the whole path of a call can be inlined.
  set_target_properties(${module} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(${module} PRIVATE -Wall -Wextra -fno-plt)
  target_link_libraries(${module} PRIVATE commlib::commlib)
  if(COMMLIB_USE_INSTALLED_CORE)
    set_target_properties(${module} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  else()
    set_target_properties(${module} PROPERTIES INSTALL_RPATH "$ORIGIN")
    # A conda compiler puts its environment's lib/ first, where another libcommlib may be.
    target_link_options(${module} BEFORE PRIVATE "LINKER:-rpath,$ORIGIN")
  endif()
  install(TARGETS ${module} LIBRARY DESTINATION commlib)
endforeach()
target_compile_options(_xla_mpi PRIVATE -Wno-missing-field-initializers)
