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
  if (result_) borrowed_.push_back(result_);
  give_back();
}

void commlib_work::take(const commlib_job& given, int ranks) {
  job = given;
  in_axes_.assign(job.in.axes, job.in.axes + job.in.axis_count);
  out_axes_.assign(job.out.axes, job.out.axes + job.out.axis_count);
  job.in.axes = in_axes_.data();
  job.out.axes = out_axes_.data();
  if (!job.send) return;
  send.assign(job.send, job.send + ranks);
  receive.assign(job.receive, job.receive + ranks);
  job.send = send.data();
  job.receive = receive.data();
}

std::byte* commlib_work::borrow(size_t bytes) {
  return bytes ? borrowed_.emplace_back(gpu.allocate(bytes, stream.get())) : nullptr;
}

void commlib_work::give_back() {
  if (borrowed_.empty()) return;
  const OnDevice current(gpu);
  const RelaxedCapture relaxed;
  // A failure here is the device's, and the next query reports it.
  for (std::byte* memory : std::exchange(borrowed_, {})) cudaFreeAsync(memory, stream.get());
}

std::byte* commlib_work::reserve(size_t bytes) {
  result_ = gpu.allocate(result_bytes_ = bytes, gpu.own_stream.get());
  gpu.drain(gpu.own_stream.get(), timeout);  // after which any stream may use it
  return result_;
}

void commlib_work::seal() {
  give_back();
  finished_ = gpu.record(stream.get());
  sealed_ = true;
}

void commlib_work::seal_after_failure() {
  if (sealed_) return;
  try {
    seal();
  } catch (const Failure&) {
    sealed_ = true;  // a device that cannot even do that runs nothing any more
  }
}

bool commlib_work::is_idle() const {
  if (!sealed_) return stream == gpu.own_stream;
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
