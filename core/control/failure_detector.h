#pragma once

#include <map>

#include "control/gossip.h"
#include "control/liveness_clock.h"

namespace commlib {

// Decides whether a silent member has failed. Not thread-safe.
//
// At half the timeout it sends a liveness probe to the whole job, which reaches a member by any
// remaining route. If the silent member replies, only the connection has failed. If not, that
// member and all others that did not reply are marked lost, so that a host's ranks are reported
// together.
class FailureDetector {
 public:
  FailureDetector(int me, int members, LivenessClock& clock, Gossip& gossip)
      : me_(me), members_(members), clock_(clock), gossip_(gossip) {}

  // Call it once for each heartbeat. The connections have been read since `moment`.
  void check(const Silences& silences, Seconds moment);
  void answer_probe(uint64_t number);
  bool suspects(int member) const { return suspects_.contains(member); }

 private:
  bool has_answered(int member, uint64_t probe) const;
  void mark_unresponsive_lost(uint64_t probe);

  const int me_, members_;
  LivenessClock& clock_;
  Gossip& gossip_;
  uint64_t last_probe_ = 0;  // the latest, from any member
  Seconds last_probe_time_ = -kForever;
  std::map<int, uint64_t> suspects_;  // with the probe that each must answer
};

}  // namespace commlib
