#pragma once

#include <atomic>
#include <vector>

#include "gpu.h"

// One call. Two events tie it to the caller's stream: `ready` keeps the command from reading what
// the caller has yet to compute, and `finished_` keeps the caller from reading too early. Its
// device must be current for every member but the destructor.
struct commlib_work {
  commlib_work(commlib::cuda::Gpu& gpu, cudaStream_t callers, double timeout);
  ~commlib_work();

  // Copies the command and all that it points to, since a launch may outlast a call that has
  // failed.
  void take(const commlib_command& given, int ranks);
  // Memory that lasts until the command's last step.
  std::byte* allocate_scratch(size_t bytes);
  std::byte* reserve(size_t bytes);
  // Nothing more will be queued for the command.
  void mark_queued();
  void mark_queued_after_failure();
  bool is_queued() const { return queued_; }
  // Whether the device is done with the tensors, or never had them.
  bool is_idle() const;
  void hand_over(cudaStream_t callers, std::byte* to, bool block);

  commlib::cuda::Gpu& gpu;
  const double timeout;
  std::shared_ptr<commlib_work> self;  // the core's reference; the NCCL thread has another
  commlib::cuda::Stream stream;        // the NcclComm's, once there is a command
  commlib::cuda::Event ready;
  commlib_command command = {};
  std::vector<commlib_part> send, receive;

 private:
  void free_scratch();

  std::vector<commlib_axis> in_axes_, out_axes_;
  commlib::cuda::Event finished_, delivered_;
  std::atomic<bool> queued_ = false;
  std::vector<std::byte*> scratch_;
  std::byte* result_ = nullptr;
  size_t result_bytes_ = 0;
};

namespace commlib::cuda {

using Work = commlib_work;

}  // namespace commlib::cuda
