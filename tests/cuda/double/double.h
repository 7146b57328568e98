// What the files of the double share.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string_view>
#include <vector>

// Breaking a documented rule ends the process, where the real thing might hang or corrupt data.
inline void require(bool kept, const char* rule) {
  if (kept) return;
  std::fprintf(stderr, "the double of CUDA and NCCL: %s\n", rule);
  std::abort();
}

// Tests set these through double_set, and read the counts through double_get.
struct Knobs {
  std::atomic<long> devices = 8, driver = 12090, startup_error = 0, nccl = 22703;
  std::atomic<long> kernel_error = 0, nccl_error = 0, memory_limit = 1L << 40;
  std::atomic<long> nccl_stalls = 0;       // whenever it connects
  std::atomic<long> nccl_start_up_ms = 0;  // of work, during which it must not be freed
  // Which streams ignore cudaStreamWaitEvent: 1 for the plugin's, 2 for the callers'.
  std::atomic<long> deaf_streams = 0;

  std::atomic<long> pool_bytes = 0, communicators = 0, events = 0, threads_in_nccl = 0;
  std::atomic<long> contexts = 0;    // a bit for each device that has been made current
  std::atomic<long> last_count = 0;  // of the first call in NCCL's latest launch
  // These only grow. NVLink's switches take no scaled sum.
  std::atomic<long> cuda_calls = 0, nccl_calls = 0, scaled_sums = 0, aborts = 0;
  std::atomic<long> nccl_launches = 0, launches_off_main = 0, nccl_threads = 0;
};
inline Knobs knobs;

// For an object that is never freed, so that a late use is caught: a leak check then finds it held.
template <class T>
T* kept(T* object) {
  static std::mutex mutex;
  static auto& all = *new std::vector<T*>;
  const std::lock_guard lock(mutex);
  return all.emplace_back(object);
}

int current_device();
int device_of(cudaStream_t stream);
// `work` runs later, on the stream's own thread.
void enqueue(cudaStream_t stream, std::function<void()> work);
// Whether this thread may not now query or free, because some stream is being captured.
bool spoils_a_capture();
bool is_on_device(const void* data, size_t bytes, int device);
