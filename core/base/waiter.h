#pragma once

#include <cstdint>

#include "base/queue.h"

namespace commlib {

// Work that need not be polled while it waits: it parks, and whatever it waits for wakes it. All of
// this happens on the thread that drives.
class Waiter {
 public:
  // From now on, waking appends it to `runnable`. With none it is always polled, and never parks.
  void schedule_on(Queue<Waiter>& runnable) { runnable_ = &runnable; }

  void park() {
    if (runnable_ && state_ == kRunning) state_ = kParked;
  }
  void wake() {
    if (state_ != kParked) return;
    state_ = kQueued;
    runnable_->push(*this);
  }
  // It runs again after the transport has been polled.
  void yield() {
    park();
    wake();
  }
  // For whoever takes it from the queue.
  void set_running() { state_ = kRunning; }
  bool is_running() const { return state_ == kRunning; }

  Waiter* next = nullptr;

 private:
  Queue<Waiter>* runnable_ = nullptr;
  enum : uint8_t { kRunning, kParked, kQueued } state_ = kRunning;
};

}  // namespace commlib
