#include "control/inquest.h"

#include <vector>

namespace commlib {

void Inquest::judge(const Silences& silences, Seconds moment) {
  const std::map<int, uint64_t> earlier = std::exchange(suspects_, {});
  for (const auto& [member, since] : silences) {
    // It may have been well until its next beat was due.
    const Seconds silent = moment - since - pulse_.beat;
    if (silent < pulse_.timeout / 2) continue;
    if (gossip_.has_departed(member) || gossip_.is_severed_from(member)) continue;
    const auto suspect = earlier.find(member);
    if (suspect == earlier.end()) {
      // Its other neighbours notice too. One roll call serves all, if the silence began before it.
      if (called_ < since + 2 * pulse_.beat) gossip_.learn({Fact::kAsked, 0, 0, roll_call_ + 1});
      suspects_[member] = roll_call_;
    } else if (silent < pulse_.timeout) {
      suspects_.insert(*suspect);
    } else if (has_answered(member, suspect->second)) {
      gossip_.learn({Fact::kSevered, std::min(me_, member), 0, 0, uint64_t(std::max(me_, member))});
    } else {
      give_up_absent(suspect->second);
    }
  }
}

void Inquest::answer_roll_call(uint64_t number) {
  roll_call_ = std::max(roll_call_, number);
  called_ = pulse_.time();
  gossip_.learn({Fact::kEntered, me_, 0, number});
}

bool Inquest::has_answered(int member, uint64_t roll_call) const {
  const Fact* answer = gossip_.find(Fact::kEntered, member);
  return answer && answer->value >= roll_call;
}

void Inquest::give_up_absent(uint64_t roll_call) {
  std::vector<int> absent;
  std::vector<int> present;
  for (int member = 0; member < members_; ++member) {
    // One that has answered and left since was on our side all the same.
    if (has_answered(member, roll_call)) {
      present.push_back(member);
    } else if (!gossip_.has_departed(member)) {
      absent.push_back(member);
    }
  }
  // As in a ballot, a tie goes to the side with the lowest member.
  const bool is_apart =
      absent.size() == present.size() ? absent < present : absent.size() > present.size();
  const Fact::Loss loss = is_apart ? Fact::kApart : Fact::kSilent;
  for (const int member : absent) gossip_.learn({Fact::kLost, member, 0, 0, loss});
}

}  // namespace commlib
