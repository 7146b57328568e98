// Device memory starts as garbage, and cannot be touched once it is freed.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "double.h"

struct CUmemPoolHandle_st {
  int device;
};

namespace {

struct Allocation {
  size_t bytes;
  int device;
  bool of_plugin;
};

std::mutex memory_mutex;
auto& allocations = *new std::map<const char*, Allocation, std::greater<>>;

void* allocate(Allocation what) {
  void* data =
      mmap(nullptr, what.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(data != MAP_FAILED, "an allocation must have a size");
  std::memset(data, 0xa5, what.bytes);
  const std::lock_guard lock(memory_mutex);
  allocations[static_cast<char*>(data)] = what;
  if (what.of_plugin) knobs.pool_bytes += what.bytes;
  return data;
}

void release(void* data) {
  const std::lock_guard lock(memory_mutex);
  const auto found = allocations.extract(static_cast<char*>(data));
  require(!found.empty(), "only what was allocated can be freed, and only once");
  if (found.mapped().of_plugin) knobs.pool_bytes -= found.mapped().bytes;
  // The addresses stay taken, so that a late use faults.
  mmap(data, found.mapped().bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

}  // namespace

bool is_on_device(const void* data, size_t bytes, int device) {
  const auto* first = static_cast<const char*>(data);
  const std::lock_guard lock(memory_mutex);
  const auto found = allocations.lower_bound(first);
  return found != allocations.end() && found->second.device == device &&
         first + bytes <= found->first + found->second.bytes;
}

extern "C" {

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  *pool = new CUmemPoolHandle_st{properties->location.id};
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }

cudaError_t cudaMallocFromPoolAsync(void** data, size_t bytes, cudaMemPool_t pool, cudaStream_t) {
  ++knobs.cuda_calls;
  if (knobs.pool_bytes + long(bytes) > knobs.memory_limit) return cudaErrorMemoryAllocation;
  *data = allocate({bytes, pool->device, true});
  return cudaSuccess;
}

cudaError_t cudaMallocAsync(void** data, size_t bytes, cudaStream_t stream) {
  *data = allocate({bytes, device_of(stream), false});
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  ++knobs.cuda_calls;
  require(!spoils_a_capture(), "a free on any thread spoils a capture");
  enqueue(stream, [data] { release(data); });
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) {
  *data = allocate({bytes, -1, false});
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  ++knobs.cuda_calls;
  const int device = device_of(stream);
  const auto is_reachable = [=](const void* data) {
    return is_on_device(data, bytes, device) || is_on_device(data, bytes, -1);
  };
  require(is_reachable(to) && is_reachable(from),
          "an asynchronous copy must stay within the device's memory, or pinned memory");
  const auto *a = static_cast<const char*>(to), *b = static_cast<const char*>(from);
  require(a + bytes <= b || b + bytes <= a, "the two ends of a copy must not overlap");
  enqueue(stream, [=] { std::memcpy(to, from, bytes); });
  return cudaSuccess;
}
}
