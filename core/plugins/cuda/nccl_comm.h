#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_set>

#include "network_names.h"
#include "work.h"

// An NCCL communicator, with a stream and a thread of its own.
//
// The communicator is blocking, because a non-blocking one starts a thread for every launch, and
// can hang in NCCL 2.26. A launch then waits for other ranks if it has to connect to them, and for
// the device if much is queued. Those launches go to the thread, and the caller makes the rest. The
// thread also aborts, which may wait for the kernels of other communicators. No member but `group`
// waits for any of that.
struct commlib_device_comm : std::enable_shared_from_this<commlib_device_comm> {
  // It lives until its thread has ended, and `release` has been called.
  static commlib_device_comm* join(commlib::cuda::Gpu& gpu, const commlib_device_comm_id& id,
                                   int rank, int size, const commlib_device_route& route);
  void release();

  void start(std::span<const commlib_command> commands);
  bool poll_launched(const commlib_work& work);
  bool poll_finished(const commlib_work& work);
  bool poll_aborted();

  // For a launch: makes the NCCL calls of `calls`, which gets the communicator, as one group.
  void group(auto calls) {
    start_group();
    try {
      calls(comm_.load());
    } catch (...) {
      ncclGroupEnd();  // or this thread's later calls would join it
      throw;
    }
    end_group();
  }

  commlib::cuda::Gpu& gpu;
  const int rank, size;
  const commlib::cuda::Stream stream;
  int* const aborted;                       // a flag that kernels read
  std::optional<ncclRedOp_t> float16_mean;  // once a launch has made it

 private:
  using Works = std::vector<std::shared_ptr<commlib_work>>;

  commlib_device_comm(commlib::cuda::Gpu& gpu, const commlib_device_comm_id& id, int rank, int size,
                      const commlib_device_route& route);
  void start_thread(void (commlib_device_comm::*body)());
  void throw_failure();
  void note_failure();
  void launch(const Works& works);
  void connect();
  void connect_over(const std::string& network);
  void start_group() const;
  void end_group() const;
  void leave();
  bool abort();

  void serve();
  void unblock();

  const commlib_device_comm_id id_;
  commlib::cuda::NetworkNames networks_;
  const bool launches_block_;  // until their kernels have ended
  std::shared_ptr<commlib_device_comm> self_;
  std::unordered_set<uint64_t> launched_;  // see `launch_key`
  std::atomic<size_t> unfinished_ = 0;     // commands
  std::atomic<int> threads_ = 0;
  std::atomic<bool> is_connected_ = false, leaving_ = false;

  std::mutex using_comm_;
  ncclComm_t made_ = nullptr;
  std::atomic<ncclComm_t> comm_ = nullptr;  // until it is aborted

  std::mutex mutex_;
  std::condition_variable changed_;
  Works for_thread_;
  bool is_launching_ = false;  // the thread
  std::optional<commlib::cuda::Failure> failure_;
};

namespace commlib::cuda {

using NcclComm = commlib_device_comm;

}  // namespace commlib::cuda
