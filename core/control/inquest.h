#pragma once

#include <map>

#include "control/gossip.h"
#include "control/pulse.h"

namespace commlib {

// Decides what a silence means. Not thread-safe.
//
// Half-way to the timeout it calls the roll of the whole job, which reaches a member by any way
// that is left. If the silent member answers, it is only the connection that has failed. If not,
// it is lost, and with it all others that did not answer: a host's ranks are named together.
class Inquest {
 public:
  Inquest(int me, int members, Pulse& pulse, Gossip& gossip)
      : me_(me), members_(members), pulse_(pulse), gossip_(gossip) {}

  // Once in each beat. The connections have been read since `moment`.
  void judge(const Silences& silences, Seconds moment);
  void answer_roll_call(uint64_t number);
  bool suspects(int member) const { return suspects_.contains(member); }

 private:
  bool has_answered(int member, uint64_t roll_call) const;
  void give_up_absent(uint64_t roll_call);

  const int me_, members_;
  Pulse& pulse_;
  Gossip& gossip_;
  uint64_t roll_call_ = 0;  // the latest, whoever made it
  Seconds called_ = -kForever;
  std::map<int, uint64_t> suspects_;  // with the roll call that each must answer
};

}  // namespace commlib
