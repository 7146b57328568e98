#include "transfer.h"

#include <cstdlib>
#include <cstring>
#include <functional>
#include <numeric>
#include <thread>

namespace commlib::xla {
namespace {

constexpr std::chrono::seconds kLongestDrain(30);

int64_t count_of(const commlib_tensor& tensor) {
  return std::reduce(tensor.shape, tensor.shape + tensor.ndim, int64_t{1}, std::multiplies());
}

// A fused buffer. On a GPU it comes from XLA's allocator, which reuses memory in stream order.
class Scratch {
 public:
  Scratch(const CallFrame& frame, bool is_on_device, size_t size)
      : frame_(frame), is_on_device_(is_on_device), size_(std::max<size_t>(size, 1)) {
    if (!is_on_device) {
      data_ = std::malloc(size_);
      return;
    }
    Allocate arguments = {kHeader<Allocate>, frame.context, size_, 16, nullptr};
    if (succeeded(frame.api->allocate(&arguments))) data_ = arguments.data;
  }
  Scratch(const Scratch&) = delete;

  ~Scratch() {
    if (!is_on_device_) {
      std::free(data_);
    } else if (data_) {
      Free arguments = {kHeader<Free>, frame_.context, size_, data_};
      succeeded(frame_.api->free(&arguments));
    }
  }

  // Null if there is no memory.
  void* data() const { return data_; }

 private:
  bool succeeded(Error* error) const {
    DestroyError arguments = {kHeader<DestroyError>, error};
    if (error) frame_.api->destroy_error(&arguments);
    return !error;
  }

  const CallFrame& frame_;
  const bool is_on_device_;
  const size_t size_;
  void* data_ = nullptr;
};

// An aborted call on a GPU leaves NaN in floats, but any other dtype would pass for a good result.
bool shows_abort(int32_t dtype) { return dtype >= COMMLIB_FLOAT16; }

}  // namespace

Transfer::Transfer(const CallFrame& frame, const Plan& plan, void* stream)
    : frame_(frame), plan_(plan), comm_(plan.lease->comm()) {
  options_.struct_size = sizeof options_;
  options_.stream = stream;
}

commlib_status Transfer::run() try {
  bool must_wait = false;
  for (const Batch& batch : plan_.batches) {
    const size_t first = batch.leaves[0];
    const commlib_status status = batch.leaves.size() > 1
                                      ? run_fused(batch)
                                      : run_one(leaf(frame_.operands, first, batch.dtype),
                                                leaf(frame_.results, first, batch.dtype));
    if (status) return status;
    must_wait |= plan_.device >= 0 && !shows_abort(batch.dtype);
  }
  return must_wait ? commlib_await_device(comm_, -1) : COMMLIB_OK;
} catch (const std::bad_alloc&) {
  return break_job("out of memory in a collective of JAX's");
}

commlib_status Transfer::set_is_due(bool is_due) {
  auto* choices = static_cast<bool*>(frame_.operands.items[frame_.operands.count - 1]->data);
  void* result = frame_.results.items[frame_.results.count - 1]->data;
  const int64_t one[] = {1};
  const commlib_tensor choice = tensor(choices + is_due, COMMLIB_UINT8, one);
  return copy({&choice, 1}, tensor(result, COMMLIB_UINT8, one), false);
}

commlib_tensor Transfer::tensor(void* data, int32_t dtype, std::span<const int64_t> shape) const {
  const int32_t device_type = plan_.device < 0 ? COMMLIB_DEVICE_CPU : COMMLIB_DEVICE_CUDA;
  const auto ndim = static_cast<int32_t>(shape.size());
  return {data, dtype, ndim, shape.data(), nullptr, device_type, std::max(plan_.device, 0), 0};
}

commlib_tensor Transfer::leaf(const Buffers& buffers, size_t index, int32_t dtype) const {
  const Buffer& buffer = *buffers.items[1 + index];  // after the token
  return tensor(buffer.data, dtype, {buffer.shape, buffer.shape + buffer.ndim});
}

commlib_status Transfer::start(const commlib_tensor& in, const commlib_tensor& out) {
  switch (plan_.kind) {
    case Kind::kAllreduce:
      return commlib_allreduce(comm_, &in, &out, plan_.argument, &options_);
    case Kind::kReduceScatter:
      return commlib_reduce_scatter(comm_, &in, &out, plan_.argument, &options_);
    case Kind::kAllgather:
      return commlib_allgather(comm_, &in, &out, &options_);
    case Kind::kBroadcast:
      return commlib_broadcast(comm_, &in, &out, plan_.argument, &options_);
    case Kind::kAlltoall:
      break;
  }
  return commlib_alltoall(comm_, &in, &out, nullptr, nullptr, &options_);
}

commlib_status Transfer::run_one(const commlib_tensor& in, const commlib_tensor& out) {
  const commlib_status status = plan_.device < 0 ? start(in, out) : run_on_device(in, out);
  if (status || plan_.kind != Kind::kAlltoall) return status;
  // The engine's alltoall also exchanges the numbers of rows, which here are all one.
  const int64_t size = commlib_size(comm_);
  std::vector<int64_t> rows(size, 1);
  const commlib_tensor counts = {rows.data(), COMMLIB_INT64, 1, &size, nullptr, 0, 0, 0};
  return commlib_alltoall(comm_, &counts, &counts, nullptr, nullptr, nullptr);
}

// Returns once the call is queued. After a failure XLA reuses the buffers, so then it first waits
// for the work that may still write to them.
commlib_status Transfer::run_on_device(const commlib_tensor& in, const commlib_tensor& out) {
  commlib_request* request = nullptr;
  options_.request = &request;
  options_.waits_next = 1;
  commlib_status status = start(in, out);
  options_.request = nullptr;
  if (status) return status;
  status = commlib_wait(request, -1);
  const auto deadline = std::chrono::steady_clock::now() + kLongestDrain;
  while (status && !commlib_done(request) && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  commlib_request_free(request);
  return status;
}

commlib_status Transfer::run_fused(const Batch& batch) {
  std::vector<commlib_tensor> ins, outs;
  int64_t count = 0;
  for (const size_t index : batch.leaves) {
    const commlib_tensor in = leaf(frame_.operands, index, batch.dtype);
    if (count_of(in) == 0) continue;
    count += count_of(in);
    ins.push_back(in);
    outs.push_back(leaf(frame_.results, index, batch.dtype));
  }
  const Scratch scratch(frame_, plan_.device >= 0, count * commlib_dtype_size(batch.dtype));
  if (!scratch.data()) return break_job("out of memory for the fused leaves of an allreduce");
  const commlib_tensor flat = tensor(scratch.data(), batch.dtype, {&count, 1});
  if (const commlib_status status = copy(ins, flat, false)) return status;
  if (const commlib_status status = run_one(flat, flat)) return status;
  return copy(outs, flat, true);
}

commlib_status Transfer::copy(std::span<const commlib_tensor> parts, const commlib_tensor& flat,
                              bool to_parts) {
  if (plan_.device >= 0 && !parts.empty()) {
    const auto fuse = to_parts ? commlib_unpack : commlib_pack;
    return fuse(parts.data(), parts.size(), &flat, 1, options_.stream);
  }
  void* next = flat.data;
  for (const commlib_tensor& part : parts) {
    const size_t bytes = count_of(part) * commlib_dtype_size(part.dtype);
    std::memcpy(to_parts ? part.data : next, to_parts ? next : part.data, bytes);
    next = static_cast<char*>(next) + bytes;
  }
  return COMMLIB_OK;
}

// The other ranks are already in the call. The barrier fails at once, with the reason.
commlib_status Transfer::break_job(const char* reason) {
  commlib_break(comm_, reason);
  return commlib_barrier(comm_, nullptr);
}

}  // namespace commlib::xla
