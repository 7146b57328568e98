// Each stream is a thread that works through a queue, and is slow to start.
#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "double.h"

struct CUstream_st {
  CUstream_st(int device, bool of_plugin) : device(device), of_plugin(of_plugin) {
    std::thread([this] { serve(); }).detach();
  }

  void serve() {
    for (std::unique_lock lock(mutex); !destroyed || !queue.empty();) {
      if (queue.empty()) {
        filled.wait(lock);
        // Whoever reads without waiting for this stream should find stale data.
        filled.wait_for(lock, std::chrono::microseconds(200), [] { return false; });
        continue;
      }
      const auto work = std::move(queue.front());
      lock.unlock();
      work();
      lock.lock();
      queue.pop_front();
    }
  }

  const int device;
  const bool of_plugin;
  std::mutex mutex;
  std::condition_variable filled;
  std::deque<std::function<void()>> queue;
  bool destroyed = false, capturing = false;
};

struct CUevent_st {
  const int device = current_device();
  std::shared_future<void> reached;
};

namespace {

std::mutex kernels_mutex;
auto& loaded_kernels = *new std::set<void*>;
std::atomic<int> captures = 0;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

// 0 and 1 both name the current device's default stream.
CUstream_st& resolve(cudaStream_t stream) {
  if (reinterpret_cast<uintptr_t>(stream) > 1) return *stream;
  static std::mutex mutex;
  static auto& defaults = *new std::map<int, CUstream_st>;
  const std::lock_guard lock(mutex);
  return defaults.try_emplace(current_device(), current_device(), false).first->second;
}

std::shared_future<void> mark(cudaStream_t stream) {
  const auto promise = std::make_shared<std::promise<void>>();
  std::shared_future<void> reached = promise->get_future();
  enqueue(stream, [promise] { promise->set_value(); });
  return reached;
}

}  // namespace

int device_of(cudaStream_t stream) { return resolve(stream).device; }

void enqueue(cudaStream_t handle, std::function<void()> work) {
  CUstream_st& stream = resolve(handle);
  const std::lock_guard lock(stream.mutex);
  require(!stream.destroyed, "a stream must not be used after it is destroyed");
  stream.queue.push_back(std::move(work));
  stream.filled.notify_one();
}

cudaError_t load_kernel(void* kernel) {
  const std::lock_guard lock(kernels_mutex);
  loaded_kernels.insert(kernel);
  return cudaSuccess;
}

cudaError_t queue_kernel(void* kernel, cudaStream_t stream, std::function<void()> run) {
  ++knobs.cuda_calls;
  const std::lock_guard lock(kernels_mutex);
  require(loaded_kernels.contains(kernel),
          "loading a kernel at its launch may wait for the device");
  if (knobs.kernel_error) return static_cast<cudaError_t>(knobs.kernel_error.load());
  if (device_of(stream) != current_device()) return cudaErrorInvalidResourceHandle;
  enqueue(stream, std::move(run));
  return cudaSuccess;
}

bool spoils_a_capture() { return captures && capture_mode != cudaStreamCaptureModeRelaxed; }

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0, *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  require(flags & cudaStreamNonBlocking, "a stream must not be tied to the default stream");
  *stream = kept(new CUstream_st(current_device(), priority != 0));
  return cudaSuccess;
}

// What it holds still runs. The object is kept, to catch a later use.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::lock_guard lock(stream->mutex);
  stream->destroyed = true;
  stream->filled.notify_one();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  ++knobs.cuda_calls;
  *status = resolve(stream).capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  ++knobs.cuda_calls;
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  ++knobs.cuda_calls;
  const std::lock_guard lock(stream->mutex);
  return stream->queue.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  ++knobs.cuda_calls;
  if (knobs.deaf_streams == (resolve(stream).of_plugin ? 1 : 2)) return cudaSuccess;
  // As in CUDA, an event that has yet to be recorded holds up nothing.
  if (event->reached.valid()) enqueue(stream, [reached = event->reached] { reached.wait(); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  ++knobs.cuda_calls;
  *event = new CUevent_st;
  ++knobs.events;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  ++knobs.cuda_calls;
  delete event;
  --knobs.events;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  ++knobs.cuda_calls;
  if (event->device != device_of(stream)) return cudaErrorInvalidResourceHandle;
  event->reached = mark(stream);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  ++knobs.cuda_calls;
  require(!spoils_a_capture(), "a query on any thread spoils a capture");
  const bool pending = event->reached.valid() && event->reached.wait_for(std::chrono::seconds(0)) !=
                                                     std::future_status::ready;
  return pending ? cudaErrorNotReady : cudaSuccess;
}

// The rest are for the tests alone.

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  mark(stream).wait();
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, void (*function)(void*), void* argument) {
  enqueue(stream, [=] { function(argument); });
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) {
  stream->capturing = true;
  ++captures;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, void**) {
  stream->capturing = false;
  --captures;
  return cudaSuccess;
}
}
