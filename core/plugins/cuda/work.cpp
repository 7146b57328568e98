#include "work.h"

#include <utility>

#include "transfers.h"

using namespace commlib::cuda;

commlib_work::commlib_work(Gpu& gpu, cudaStream_t callers, double timeout)
    : gpu(gpu), timeout(timeout), stream(gpu.own_stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(callers, &capture), "use the stream");
  if (capture != cudaStreamCaptureStatusNone) {
    throw Failure{COMMLIB_BAD_VALUE,
                  "a call cannot be captured in a CUDA graph, because the ranks check it on the "
                  "host: make it outside the capture"};
  }
  ready = gpu.record(callers);
}

commlib_work::~commlib_work() {
  if (result_) scratch_.push_back(result_);
  free_scratch();
}

void commlib_work::take(const commlib_command& given, int ranks) {
  command = given;
  in_axes_.assign(command.in.axes, command.in.axes + command.in.axis_count);
  out_axes_.assign(command.out.axes, command.out.axes + command.out.axis_count);
  command.in.axes = in_axes_.data();
  command.out.axes = out_axes_.data();
  if (!command.send) return;
  send.assign(command.send, command.send + ranks);
  receive.assign(command.receive, command.receive + ranks);
  command.send = send.data();
  command.receive = receive.data();
}

std::byte* commlib_work::allocate_scratch(size_t bytes) {
  return bytes ? scratch_.emplace_back(gpu.allocate(bytes, stream.get())) : nullptr;
}

void commlib_work::free_scratch() {
  if (scratch_.empty()) return;
  const OnDevice current(gpu);
  const RelaxedCapture relaxed;
  // A failure here is the device's, and the next query reports it.
  for (std::byte* memory : std::exchange(scratch_, {})) cudaFreeAsync(memory, stream.get());
}

std::byte* commlib_work::reserve(size_t bytes) {
  result_ = gpu.allocate(result_bytes_ = bytes, gpu.own_stream.get());
  gpu.drain(gpu.own_stream.get(), timeout);  // after which any stream may use it
  return result_;
}

void commlib_work::mark_queued() {
  free_scratch();
  finished_ = gpu.record(stream.get());
  queued_ = true;
}

void commlib_work::mark_queued_after_failure() {
  if (queued_) return;
  try {
    mark_queued();
  } catch (const Failure&) {
    queued_ = true;  // a device that cannot even do that runs nothing any more
  }
}

bool commlib_work::is_idle() const {
  if (!queued_) return stream == gpu.own_stream;
  return !finished_ || has_happened(finished_);
}

void commlib_work::hand_over(cudaStream_t callers, std::byte* to, bool block) {
  for (const Event* event : {&finished_, &delivered_}) {
    if (*event) check(cudaStreamWaitEvent(callers, event->get(), 0), "order the stream");
  }
  if (to && result_) {
    const RelaxedCapture relaxed;
    copy_bytes(to, result_, result_bytes_, callers);
    check(cudaFreeAsync(std::exchange(result_, nullptr), callers), "free working memory");
    delivered_ = gpu.record(callers);
  }
  if (block && delivered_) gpu.drain(callers, timeout);
}
