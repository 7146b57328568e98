commlib_add_plugin(ucx entry.cpp process_hooks.cpp messenger.cpp network.cpp ports.cpp worker.cpp)
target_link_libraries(commlib-ucx PRIVATE UCX::ucp UCX::ucs RDMA::ibverbs ${CMAKE_DL_LIBS})
# One translation unit lets the whole path of a small message be inlined.
set_target_properties(commlib-ucx PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
