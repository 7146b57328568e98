# Apart, because the tests compile the same files against their double of CUDA and NCCL.
set(cuda_plugin_sources
  entry.cpp gpu.cpp installation.cpp kernels.cu launch_plan.cpp nccl_comm.cpp network_names.cpp
  transfers.cpp work.cpp)
