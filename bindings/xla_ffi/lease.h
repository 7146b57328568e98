// The right to run a negotiator's rounds without Python. training/lease.py has the rules.
#pragma once

#include <commlib/commlib.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>

namespace commlib::xla {

class Lease {
 public:
  struct Use {
    uint64_t site;
    int64_t number;  // of the last unnamed operation, which may be this one
    double since;    // on the clock of Python's time.monotonic
  };

  explicit Lease(commlib_comm* comm) : comm_(comm) {}

  // Valid during a use, and while the negotiator runs an operation.
  commlib_comm* comm() const { return comm_; }

  void grant(int64_t unnamed) {
    const std::lock_guard lock(mutex_);
    is_granted_ = true;
    unnamed_ = unnamed;
  }

  int64_t revoke() {
    const std::lock_guard lock(mutex_);
    is_granted_ = false;
    return unnamed_;
  }

  // Starts a use, and returns its number. Nothing, if Python has to run the operation.
  std::optional<int64_t> acquire(uint64_t site, bool is_unnamed) {
    const Seconds now = std::chrono::steady_clock::now().time_since_epoch();
    const std::lock_guard lock(mutex_);
    if (!is_granted_ || use_) return {};
    use_ = {site, unnamed_ += is_unnamed, now.count()};
    return unnamed_;
  }

  void release() {
    const std::lock_guard lock(mutex_);
    use_.reset();
    released_.notify_all();
  }

  bool wait_until_unused(double seconds) {
    std::unique_lock lock(mutex_);
    return released_.wait_for(lock, Seconds(seconds), [&] { return !use_; });
  }

  std::optional<Use> use() {
    const std::lock_guard lock(mutex_);
    return use_;
  }

 private:
  using Seconds = std::chrono::duration<double>;

  commlib_comm* const comm_;
  std::mutex mutex_;
  std::condition_variable released_;
  bool is_granted_ = false;
  int64_t unnamed_ = 0;
  std::optional<Use> use_;
};

}  // namespace commlib::xla
