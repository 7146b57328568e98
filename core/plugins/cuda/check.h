// How failures travel inside the plugin. entry.cpp turns them into statuses.
#pragma once

#include <cuda_runtime.h>
#include <nccl.h>

#include <string>

#include "commlib/plugin_device.h"

namespace commlib::cuda {

struct Failure {
  commlib_status status;
  std::string message;
  ncclResult_t from_nccl = ncclSuccess;
};

// The exception in flight, whatever its type.
inline Failure current_failure() {
  try {
    throw;
  } catch (const Failure& failure) {
    return failure;
  } catch (const std::exception& error) {
    return {COMMLIB_FAILED, error.what()};
  }
}

inline void check(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  // A framework that shares this runtime would take the error for one of its own kernels'.
  cudaGetLastError();
  std::string message = std::string("CUDA could not ") + action + ": " + cudaGetErrorString(result);
  if (result == cudaErrorNoKernelImageForDevice || result == cudaErrorUnsupportedPtxVersion) {
    message += "; commlib was not built for this GPU, and `commlib doctor` says what to install";
  }
  if (result != cudaErrorMemoryAllocation) throw Failure{COMMLIB_FAILED, message};
  throw Failure{COMMLIB_NO_MEMORY,
                message +
                    "; leave some to commlib (XLA_PYTHON_CLIENT_MEM_FRACTION, TensorFlow's "
                    "memory growth), or pass contiguous tensors and `out`"};
}

// For the result of a query.
inline bool is_done(cudaError_t result) {
  if (result == cudaErrorNotReady) {
    cudaGetLastError();
    return false;
  }
  check(result, "run its queued work");
  return true;
}

inline void check(ncclResult_t result, const char* action) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  std::string message = std::string("NCCL could not ") + action + ": " + ncclGetErrorString(result);
  if (const char* detail = ncclGetLastError(nullptr); detail && *detail) {
    message += std::string("\nIts last error: ") + detail;
  }
  throw Failure{COMMLIB_FAILED, message, result};
}

}  // namespace commlib::cuda
