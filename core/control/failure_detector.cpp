#include "control/failure_detector.h"

#include <vector>

namespace commlib {

void FailureDetector::check(const Silences& silences, Seconds moment) {
  const std::map<int, uint64_t> earlier = std::exchange(suspects_, {});
  for (const auto& [member, since] : silences) {
    // It may have been healthy until its next heartbeat was due.
    const Seconds silent = moment - since - clock_.heartbeat_interval;
    if (silent < clock_.timeout / 2) continue;
    if (gossip_.has_departed(member) || gossip_.is_disconnected_from(member)) continue;
    const auto suspect = earlier.find(member);
    if (suspect == earlier.end()) {
      // Its other neighbours notice too. One probe serves all, if the silence began before it.
      if (last_probe_time_ < since + 2 * clock_.heartbeat_interval)
        gossip_.learn({MembershipEvent::kProbe, 0, 0, last_probe_ + 1});
      suspects_[member] = last_probe_;
    } else if (silent < clock_.timeout) {
      suspects_.insert(*suspect);
    } else if (has_answered(member, suspect->second)) {
      gossip_.learn(link_failure(me_, member, MembershipEvent::kStalled));
    } else {
      mark_unresponsive_lost(suspect->second);
    }
  }
}

void FailureDetector::answer_probe(uint64_t number) {
  last_probe_ = std::max(last_probe_, number);
  last_probe_time_ = clock_.time();
  gossip_.learn({MembershipEvent::kProbeReply, me_, 0, number});
}

bool FailureDetector::has_answered(int member, uint64_t probe) const {
  const MembershipEvent* answer = gossip_.find(MembershipEvent::kProbeReply, member);
  return answer && answer->value >= probe;
}

void FailureDetector::mark_unresponsive_lost(uint64_t probe) {
  std::vector<int> absent;
  std::vector<int> present;
  for (int member = 0; member < members_; ++member) {
    // One that has answered and left since still counts for this side.
    if (has_answered(member, probe)) {
      present.push_back(member);
    } else if (!gossip_.has_departed(member)) {
      absent.push_back(member);
    }
  }
  // As in MembershipConsensus, a tie goes to the side with the lowest member.
  const bool is_minority =
      absent.size() == present.size() ? absent < present : absent.size() > present.size();
  const MembershipEvent::FailureKind kind =
      is_minority ? MembershipEvent::kPartitioned : MembershipEvent::kSilent;
  for (const int member : absent) gossip_.learn({MembershipEvent::kLost, member, 0, 0, kind});
}

}  // namespace commlib
