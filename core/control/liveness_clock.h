#pragma once

#include <algorithm>
#include <map>
#include <utility>

#include "base/clock.h"

namespace commlib {

// The time that this process has been able to listen. It all but stands still while the process is
// suspended or starved, so that no member is blamed for our own absence. Not thread-safe.
class LivenessClock {
 public:
  explicit LivenessClock(Seconds timeout)
      : timeout(timeout), heartbeat_interval(std::clamp(timeout / 10, 0.001, 1.0)) {}

  // It must be called at least once in each `beat`.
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

// For each member, since when on the pulse's clock its quietest connection has shown no life.
struct Silences : std::map<int, Seconds> {
  void note(int member, Seconds since) {
    Seconds& earliest = try_emplace(member, since).first->second;
    earliest = std::min(earliest, since);
  }
};

}  // namespace commlib
