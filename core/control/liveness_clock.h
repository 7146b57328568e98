#pragma once

#include <algorithm>
#include <map>
#include <utility>

#include "base/clock.h"

namespace commlib {

// A clock that almost stops while this process is suspended or gets no CPU, so that such a pause is
// not taken for another member's silence. Not thread-safe.
class LivenessClock {
 public:
  explicit LivenessClock(Seconds timeout)
      : timeout(timeout), heartbeat_interval(std::clamp(timeout / 10, 0.001, 1.0)) {}

  // It must be called at least once in each `heartbeat_interval`.
  Seconds time() {
    const Seconds moment = now();
    return time_ += std::min(moment - std::exchange(last_read_, moment), 2 * heartbeat_interval);
  }

  const Seconds timeout;  // of silence
  const Seconds heartbeat_interval;

 private:
  Seconds last_read_ = now();
  Seconds time_ = 0;
};

// For each member, the LivenessClock time since which its quietest connection has been silent.
struct Silences : std::map<int, Seconds> {
  void note(int member, Seconds since) {
    Seconds& earliest = try_emplace(member, since).first->second;
    earliest = std::min(earliest, since);
  }
};

}  // namespace commlib
