// Devices, versions, errors, and the tests' knobs.
#include <cstring>
#include <map>

#include "double.h"

namespace {

thread_local intptr_t context = 0;  // the current device plus one

std::atomic<long>& knob(const char* name) {
  static const std::map<std::string_view, std::atomic<long>*> all = {
      {"devices", &knobs.devices},
      {"driver", &knobs.driver},
      {"startup_error", &knobs.startup_error},
      {"nccl", &knobs.nccl},
      {"kernel_error", &knobs.kernel_error},
      {"nccl_error", &knobs.nccl_error},
      {"memory_limit", &knobs.memory_limit},
      {"nccl_stalls", &knobs.nccl_stalls},
      {"nccl_start_up_ms", &knobs.nccl_start_up_ms},
      {"deaf_streams", &knobs.deaf_streams},
      {"pool_bytes", &knobs.pool_bytes},
      {"communicators", &knobs.communicators},
      {"events", &knobs.events},
      {"threads_in_nccl", &knobs.threads_in_nccl},
      {"contexts", &knobs.contexts},
      {"last_count", &knobs.last_count},
      {"cuda_calls", &knobs.cuda_calls},
      {"nccl_calls", &knobs.nccl_calls},
      {"scaled_sums", &knobs.scaled_sums},
      {"aborts", &knobs.aborts},
      {"nccl_launches", &knobs.nccl_launches},
      {"launches_off_main", &knobs.launches_off_main},
      {"nccl_threads", &knobs.nccl_threads}};
  return *all.at(name);
}

int get_context(void** current) {
  ++knobs.cuda_calls;
  *current = reinterpret_cast<void*>(context);
  return 0;
}

int set_context(void* current) {
  ++knobs.cuda_calls;
  context = reinterpret_cast<intptr_t>(current);
  return 0;
}

}  // namespace

// As in CUDA, a thread that has chosen none uses device 0, and so makes a context there.
int current_device() {
  if (!context) cudaSetDevice(0);
  return static_cast<int>(context - 1);
}

extern "C" {

void double_set(const char* name, long value) { knob(name) = value; }
long double_get(const char* name) { return knob(name); }

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  if (error == cudaErrorInvalidDevice) return "invalid device ordinal";
  return error == cudaErrorInvalidResourceHandle ? "invalid resource handle" : "some error";
}

cudaError_t cudaGetLastError() {
  ++knobs.cuda_calls;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = static_cast<int>(knobs.driver);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long, void*) {
  *function = nullptr;
  if (!std::strcmp(name, "cuCtxGetCurrent")) *function = reinterpret_cast<void*>(get_context);
  if (!std::strcmp(name, "cuCtxSetCurrent")) *function = reinterpret_cast<void*>(set_context);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (knobs.startup_error) return static_cast<cudaError_t>(knobs.startup_error.load());
  if (knobs.driver / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  *count = static_cast<int>(knobs.devices);
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
  *device = context ? current_device() : 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  ++knobs.cuda_calls;
  if (device < 0 || device >= knobs.devices) return cudaErrorInvalidDevice;
  context = device + 1;
  knobs.contexts |= 1L << device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {{'G', 'P', 'U', static_cast<char>(device)}};
  return cudaSuccess;
}
}
