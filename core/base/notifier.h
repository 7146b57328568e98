#pragma once

#include <poll.h>

#include <atomic>
#include <cstdint>
#include <vector>

#include "base/clock.h"
#include "base/fd.h"

namespace commlib {

// The part of a Notifier that other threads and processes use. It may lie in shared memory, and
// starts as all zeros. It has no alignment of its own, since every communicator holds one, and
// glibc may not use a freed block again for an over-aligned object of the same size.
struct WakeFlag {
  std::atomic<uint32_t> state;
  // A sleeper that also watches sockets cannot use a futex, and is woken by a datagram to here.
  char socket_name[16];
};

// Lets the one thread that drives a communicator sleep until something happens.
//
// The sleeper arms its flag, polls once more, and sleeps. A notifying thread first publishes its
// data with sequential consistency. So either the last poll finds the data, or that thread finds
// the flag armed.
class Notifier {
 public:
  static constexpr int kNobody = -1;

  // Lets sleep() watch sockets, at the price of a descriptor. Only before move_to().
  void open_socket();
  // From now on use `wake_flag`, which must outlive every call.
  void move_to(WakeFlag& wake_flag);

  // `awaited` is the one peer whose notify_if_awaited() matters.
  void arm(int awaited);
  void disarm();
  // Ends early on a notification, a signal, or an event on one of `sockets`, which it may change.
  void sleep(Seconds limit, std::vector<pollfd>& sockets);

  void notify() const { notify(*wake_flag_.load()); }
  void notify(WakeFlag& wake_flag) const {
    if (wake_flag.state.load()) wake(wake_flag);
  }
  void notify_if_awaited(WakeFlag& wake_flag, int me) const {
    if (wake_flag.state.load() == armed_for(me)) wake(wake_flag);
  }

 private:
  static uint32_t armed_for(int peer) { return peer + 2; }
  void wake(WakeFlag& wake_flag) const;

  WakeFlag own_ = {};
  std::atomic<WakeFlag*> wake_flag_ = &own_;
  uint32_t armed_ = 0;
  Fd socket_;
  std::atomic<bool> has_socket_ = false;
};

}  // namespace commlib
