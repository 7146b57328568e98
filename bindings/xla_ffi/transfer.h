// Moves the data of one call, between XLA's own buffers.
#pragma once

#include <span>

#include "abi.h"
#include "plan.h"

namespace commlib::xla {

// It makes the same calls of the core as training/collectives.py does for that operation, since
// another rank may be outside `jit`, or have joined.
class Transfer {
 public:
  // `stream` is XLA's, on a GPU.
  Transfer(const CallFrame& frame, const Plan& plan, void* stream);

  commlib_status run();
  // Writes the result that `Plan::steps_left` describes.
  commlib_status set_is_due(bool is_due);

 private:
  commlib_tensor tensor(void* data, int32_t dtype, std::span<const int64_t> shape) const;
  commlib_tensor leaf(const Buffers& buffers, size_t index, int32_t dtype) const;
  commlib_status start(const commlib_tensor& in, const commlib_tensor& out);
  commlib_status run_one(const commlib_tensor& in, const commlib_tensor& out);
  commlib_status run_on_device(const commlib_tensor& in, const commlib_tensor& out);
  commlib_status run_fused(const Batch& batch);
  commlib_status copy(std::span<const commlib_tensor> parts, const commlib_tensor& flat,
                      bool to_parts);
  commlib_status break_job(const char* reason);

  const CallFrame& frame_;
  const Plan& plan_;
  commlib_comm* const comm_;
  commlib_options options_ = {};
};

}  // namespace commlib::xla
