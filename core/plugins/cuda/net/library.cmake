# NCCL's network plugin. Apart, because it needs no CUDA, and the tests build it without.
#
# NCCL opens "libnccl-net.so", which the loader resolves to a loaded library with that SONAME. So
# the core puts the plugin to use by loading it, and sets no variable for a child to inherit. The
# file's name does not start with "lib", or ldconfig would offer it to every program.
function(commlib_add_nccl_net)
  set(folder ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  set(sources acceptor.cpp connection.cpp dialer.cpp entry.cpp job.cpp listener.cpp socket.cpp
    threads.cpp)
  list(TRANSFORM sources PREPEND ${folder}/)
  set(exports ${folder}/exports.map)
  add_library(commlib-nccl-net MODULE ${sources})
  target_compile_options(commlib-nccl-net PRIVATE -Wall -Wextra)
  target_link_libraries(commlib-nccl-net PRIVATE commlib Threads::Threads)
  target_link_options(commlib-nccl-net PRIVATE
    LINKER:-soname,libnccl-net.so "LINKER:--version-script=${exports}" LINKER:--no-undefined)
  set_target_properties(commlib-nccl-net PROPERTIES
    PREFIX "" INSTALL_RPATH "$ORIGIN" LINK_DEPENDS ${exports} UNITY_BUILD ON
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()
