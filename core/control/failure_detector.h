#pragma once

#include <map>

#include "control/gossip.h"
#include "control/liveness_clock.h"

namespace commlib {

// Decides what a silence means. Not thread-safe.
//
// Half-way to the timeout it calls the roll of the whole job, which reaches a member by any way
// that is left. If the silent member answers, it is only the connection that has failed. If not,
// it is lost, and with it all others that did not answer: a host's ranks are named together.
class FailureDetector {
 public:
  FailureDetector(int me, int members, LivenessClock& clock, Gossip& gossip)
      : me_(me), members_(members), clock_(clock), gossip_(gossip) {}

  // Once in each beat. The connections have been read since `moment`.
  void check(const Silences& silences, Seconds moment);
  void answer_probe(uint64_t number);
  bool suspects(int member) const { return suspects_.contains(member); }

 private:
  bool has_answered(int member, uint64_t probe) const;
  void mark_unresponsive_lost(uint64_t probe);

  const int me_, members_;
  LivenessClock& clock_;
  Gossip& gossip_;
  uint64_t last_probe_ = 0;  // the latest, whoever made it
  Seconds last_probe_time_ = -kForever;
  std::map<int, uint64_t> suspects_;  // with the roll call that each must answer
};

}  // namespace commlib
