#pragma once

#include <sched.h>

#include <atomic>

namespace commlib {

// For a lock on the latency path that is hardly ever contended: unlocking is a plain store, where
// a mutex would wait for all earlier stores to reach the peer.
class SpinLock {
 public:
  bool try_lock() { return !held_.exchange(true, std::memory_order_acquire); }
  void lock() {
    while (!try_lock()) sched_yield();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

}  // namespace commlib
