#pragma once

#include <algorithm>

#include "base/clock.h"
#include "base/log.h"
#include "collectives/tuning.h"
#include "kernels/kernels.h"

namespace commlib {

struct WaitPolicy {
  // A wait reads the clock many times in this long, unless the process is suspended. The rest of a
  // longer gap does not count towards the timeout, since the peers were likely suspended too.
  static constexpr Seconds kMaxClockGap = 0.5;

  Seconds timeout;
  Seconds stall_warning;
  bool oversubscribed;  // spinning would only keep the awaited rank off the core
  bool idle_receives;   // see commlib_config

  // A warning always comes before the timeout.
  Seconds warning(Seconds limit) const { return std::min(stall_warning, limit / 2); }
  Seconds warning() const { return warning(timeout); }
};

struct Interrupt {
  // How often a waiting thread checks for one.
  static constexpr Seconds kEvery = 0.05;

  int (*poll)(void*) = nullptr;
  void* context = nullptr;

  bool is_due() const { return poll && poll(context); }
};

// What a communicator passes on to those made from it.
struct Settings {
  const KernelSet* kernels;
  WaitPolicy wait_policy;
  Interrupt interrupt;
  Log log;
  int streams;
  Tuning tuning;
  bool zero_copy;
};

}  // namespace commlib
