// A device, and what all communicators of the process share on it.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "check.h"

namespace commlib::cuda {

class Gpu;

// Makes a device current on this thread, and then puts back what was current, even nothing.
class OnDevice {
 public:
  explicit OnDevice(const Gpu& gpu);
  OnDevice(const OnDevice&) = delete;
  ~OnDevice();

 private:
  void* previous_ = nullptr;
  bool has_switched_ = false;
};

// While it lives, this thread's queries and allocations do not spoil a graph that the framework is
// capturing.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Paces a polling loop: it yields at first, and then sleeps for a share of the time gone by.
class Backoff {
 public:
  double waited() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }
  void pause() const;

 private:
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start_ = Clock::now();
};

// Gives an event back to its device, for the next call.
struct EventRecycler {
  void operator()(cudaEvent_t event) const;
  Gpu* gpu;
};

// From here on, the device must be current.
using Stream = std::shared_ptr<CUstream_st>;
using Event = std::unique_ptr<CUevent_st, EventRecycler>;
Stream make_stream(const Gpu& gpu);
bool has_happened(const Event& event);

class Gpu {
 public:
  // Made on first use and never freed: freeing pinned memory would synchronise the device. This
  // alone does not need the device to be current.
  static Gpu& get(int device);

  // Marks how far `stream` has been filled.
  Event record(cudaStream_t stream);
  // Blocks this thread until `stream` has run what it has now.
  void drain(cudaStream_t stream, double timeout);
  // The memory can be used, and must be freed, in the order of `stream`.
  std::byte* allocate(size_t bytes, cudaStream_t stream) const;
  // A zero in the host's memory that kernels can read. It is never freed.
  int* make_flag();
  // Through pinned memory. It waits for no stream but its own.
  void copy(const commlib_layout& tensor, commlib_part part, std::byte* host, bool to_device,
            double timeout);

  void* context = nullptr;
  commlib_device_identity identity;
  Stream own_stream;  // never made to wait for another

 private:
  friend EventRecycler;

  explicit Gpu(int device);

  cudaMemPool_t pool_ = nullptr;
  std::mutex staging_;
  std::byte* pinned_ = nullptr;
  std::mutex mutex_;  // for the rest
  std::vector<cudaEvent_t> spare_events_;
  std::span<int> spare_flags_;
};

}  // namespace commlib::cuda
