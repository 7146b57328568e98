#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "control/frames.h"

namespace commlib {

// One member's part in the consensus on a group's survivors. It is Paxos, with two changes: a
// leader waits for every member that is not dropped, and dead members do not count against a
// majority. docs/architecture.md has the argument. It has no clock and no socket: it reads events,
// which must come in causal order, and says which to publish.
class MembershipConsensus {
 public:
  enum class State {
    kWaiting,   // for `ranks`
    kDecided,   // `ranks` go on, and this one is among them
    kExcluded,  // the others consider this rank lost
    kCutOff,    // it cannot reach `ranks`, which are lower members
    kMinority,  // the silent `ranks` may be the majority
  };
  struct Step {
    State state;
    std::vector<int> ranks = {};
    std::vector<MembershipEvent> to_publish = {};  // to publish, in this order
  };

  // `members` are the group's, by rank. Votes are published under the id `successor`.
  MembershipConsensus(std::vector<int> members, int rank, uint64_t group, uint64_t successor);

  // `events` are those of the processes, the group and its successor, as known at one moment.
  Step step(const std::vector<MembershipEvent>& events) const;

 private:
  enum class Presence { kPresent, kCutOff, kSilent, kLeft };
  struct View {
    std::vector<Presence> presence;
    std::vector<uint64_t> votes;
    std::vector<int> cut_from;                // the lower members that this one cannot reach
    std::map<uint64_t, std::set<int>> drops;  // by round
    std::set<uint64_t> proposed, decided;     // rounds
    uint64_t round = 0;                       // the latest that any member has voted in
    bool is_excluded = false;

    std::vector<int> ranks(Presence wanted) const;
  };

  View read(const std::vector<MembershipEvent>& events) const;
  bool has_majority_over(const std::vector<int>& side, const std::vector<int>& rest) const;
  Step outcome(View& view, uint64_t round) const;
  Step proposal(View& view, uint64_t round) const;

  const std::vector<int> members_;
  const int rank_;
  const uint64_t group_, successor_;
  std::map<int, int> rank_of_;
};

}  // namespace commlib
