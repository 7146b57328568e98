#include "gpu.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <thread>

#include "kernels.h"
#include "transfers.h"

namespace commlib::cuda {
namespace {

// No smaller than the pieces in which the core moves a tensor.
constexpr size_t kPinnedBytes = 1 << 20;
constexpr size_t kFlags = 1 << 12;
// The pool keeps this much between calls, and gives the rest back for the framework to use.
constexpr uint64_t kPoolKeeps = 64 << 20;

template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr), name);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, nullptr), name);
#endif
  if (!function) throw Failure{COMMLIB_FAILED, std::string("the NVIDIA driver has no ") + name};
  return reinterpret_cast<Function*>(function);
}

// The runtime reports device 0 on a thread that has none, and going back to that with
// cudaSetDevice would give every rank a context there. Only the driver can tell the two apart.
struct Contexts {
  int (*get)(void**) = driver_function<int(void**)>("cuCtxGetCurrent");
  int (*set)(void*) = driver_function<int(void*)>("cuCtxSetCurrent");
};

const Contexts& contexts() {
  static const Contexts functions;
  return functions;
}

template <class T>
std::span<T> allocate_pinned(size_t count) {
  void* data = nullptr;
  check(cudaHostAlloc(&data, count * sizeof(T), cudaHostAllocMapped), "pin host memory");
  return {static_cast<T*>(data), count};
}

// NCCL refuses two ranks on one device only if it takes them for one host, which NCCL_HOSTID
// decides.
commlib_device_identity identify(int device) {
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, device), "describe the device");
  commlib_device_identity identity;
  static_assert(sizeof properties.uuid == sizeof identity);
  std::memcpy(&identity, &properties.uuid, sizeof identity);
  if (const char* host = std::getenv("NCCL_HOSTID")) {
    const uint64_t hash = std::hash<std::string_view>()(host);
    for (int i = 0; i < 8; ++i) identity.bytes[8 + i] ^= static_cast<uint8_t>(hash >> 8 * i);
  }
  return identity;
}

}  // namespace

OnDevice::OnDevice(const Gpu& gpu) {
  contexts().get(&previous_);
  has_switched_ = previous_ != gpu.context;
  if (has_switched_) contexts().set(gpu.context);
}

OnDevice::~OnDevice() {
  if (has_switched_) contexts().set(previous_);
}

void Backoff::pause() const {
  if (waited() < 500e-6) return std::this_thread::yield();
  std::this_thread::sleep_for(std::chrono::duration<double>(std::min(waited() / 8, 0.01)));
}

Stream make_stream(const Gpu& gpu) {
  // Other ranks wait for this stream's kernels, so they go before the framework's.
  int lowest = 0, highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "make a stream");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "make a stream");
  return {stream, [&gpu](cudaStream_t done) {
            const OnDevice current(gpu);
            cudaStreamDestroy(done);
          }};
}

bool has_happened(const Event& event) {
  const RelaxedCapture relaxed;
  return is_done(cudaEventQuery(event.get()));
}

void EventRecycler::operator()(cudaEvent_t event) const {
  const std::lock_guard lock(gpu->mutex_);
  gpu->spare_events_.push_back(event);
}

Event Gpu::record(cudaStream_t stream) {
  cudaEvent_t spare = nullptr;
  if (const std::lock_guard lock(mutex_); !spare_events_.empty()) {
    spare = spare_events_.back();
    spare_events_.pop_back();
  }
  if (!spare) check(cudaEventCreateWithFlags(&spare, cudaEventDisableTiming), "make an event");
  Event event(spare, {this});
  check(cudaEventRecord(spare, stream), "use the stream, which must be on the tensor's device");
  return event;
}

void Gpu::drain(cudaStream_t stream, double timeout) {
  const Event event = record(stream);
  for (const Backoff backoff; !has_happened(event); backoff.pause()) {
    if (backoff.waited() > timeout && !has_happened(event)) {
      throw Failure{COMMLIB_TIMEOUT, "timed out waiting for the GPU"};
    }
  }
}

Gpu& Gpu::get(int device) {
  static std::mutex mutex;
  static auto& all = *new std::map<int, Gpu*>;
  const std::lock_guard lock(mutex);
  Gpu*& gpu = all[device];
  if (!gpu) gpu = new Gpu(device);
  return *gpu;
}

Gpu::Gpu(int device) {
  contexts().get(&context);
  const auto put_back = [previous = context](Gpu*) { contexts().set(previous); };
  const std::unique_ptr<Gpu, decltype(put_back)> current(this, put_back);
  check(cudaSetDevice(device), "use the tensor's device");
  contexts().get(&context);
  const RelaxedCapture relaxed;
  identity = identify(device);
  load_kernels();
  own_stream = make_stream(*this);

  // Not the default pool, whose settings are the framework's.
  cudaMemPoolProps pool = {};
  pool.allocType = cudaMemAllocationTypePinned;
  pool.location.type = cudaMemLocationTypeDevice;
  pool.location.id = device;
  check(cudaMemPoolCreate(&pool_, &pool), "make a memory pool");
  uint64_t keeps = kPoolKeeps;
  check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &keeps), "set up a pool");
  // Or an allocation could make its stream wait for another communicator's peers.
  int allowed = 0;
  check(cudaMemPoolSetAttribute(pool_, cudaMemPoolReuseAllowInternalDependencies, &allowed),
        "set up a pool");
  pinned_ = allocate_pinned<std::byte>(kPinnedBytes).data();
  spare_flags_ = allocate_pinned<int>(kFlags);
}

int* Gpu::make_flag() {
  const RelaxedCapture relaxed;
  const std::lock_guard lock(mutex_);
  if (spare_flags_.empty()) spare_flags_ = allocate_pinned<int>(kFlags);
  int* flag = &(spare_flags_.front() = 0);
  spare_flags_ = spare_flags_.subspan(1);
  return flag;
}

std::byte* Gpu::allocate(size_t bytes, cudaStream_t stream) const {
  const RelaxedCapture relaxed;
  void* data = nullptr;
  if (bytes) check(cudaMallocFromPoolAsync(&data, bytes, pool_, stream), "allocate working memory");
  return static_cast<std::byte*>(data);
}

void Gpu::copy(const commlib_layout& tensor, commlib_part part, std::byte* host, bool to_device,
               double timeout) {
  const std::lock_guard lock(staging_);
  for (size_t at = 0; at < part.size; at += kPinnedBytes) {
    const commlib_part piece = {part.offset + at, std::min(kPinnedBytes, part.size - at)};
    if (to_device) std::memcpy(pinned_, host + at, piece.size);
    copy_part(tensor, piece, pinned_, to_device, own_stream.get());
    drain(own_stream.get(), timeout);
    if (!to_device) std::memcpy(host + at, pinned_, piece.size);
  }
}

}  // namespace commlib::cuda
