#include "control/membership_consensus.h"

#include <algorithm>

namespace commlib {
namespace {

// The values of a kVote. Zero is a member that has yet to join.
constexpr uint64_t promised(uint64_t round) { return 2 * round + 1; }
constexpr uint64_t accepted(uint64_t round) { return 2 * round + 2; }

std::vector<int> joined(std::vector<int> some, const std::vector<int>& more) {
  some.insert(some.end(), more.begin(), more.end());
  return some;
}

}  // namespace

MembershipConsensus::MembershipConsensus(std::vector<int> members, int rank, uint64_t group,
                                         uint64_t successor)
    : members_(std::move(members)), rank_(rank), group_(group), successor_(successor) {
  for (int r = 0; r < std::ssize(members_); ++r) rank_of_[members_[r]] = r;
}

std::vector<int> MembershipConsensus::View::ranks(Presence wanted) const {
  std::vector<int> found;
  for (int r = 0; r < std::ssize(presence); ++r) {
    if (presence[r] == wanted) found.push_back(r);
  }
  return found;
}

MembershipConsensus::View MembershipConsensus::read(
    const std::vector<MembershipEvent>& events) const {
  View view;
  view.presence.assign(members_.size(), Presence::kPresent);
  view.votes.assign(members_.size(), 0);
  std::set<int> silent, closed;
  std::set<std::pair<int, int>> disconnected;  // members, the lower first
  for (const MembershipEvent& event : events) {
    // The consensus that created this group has left events of the same kinds.
    if (event.kind >= MembershipEvent::kVote && event.group != successor_) continue;
    if (event.kind == MembershipEvent::kProposed) view.proposed.insert(event.status);
    if (event.kind == MembershipEvent::kDecided) view.decided.insert(event.status);
    const auto found = rank_of_.find(event.member);
    if (found == rank_of_.end()) continue;
    const int rank = found->second;
    if (event.kind == MembershipEvent::kLost || event.kind == MembershipEvent::kLeft)
      view.presence[rank] = Presence::kLeft;
    if (event.kind == MembershipEvent::kLost && event.status != MembershipEvent::kDied)
      silent.insert(rank);
    if (event.kind == MembershipEvent::kLost && rank == rank_) view.is_excluded = true;
    if (event.kind == MembershipEvent::kDisconnected)
      disconnected.emplace(event.member, event.status);
    if (event.kind == MembershipEvent::kClosed &&
        (event.group != group_ || event.status != MembershipEvent::kShrinking)) {
      closed.insert(rank);
    }
    if (event.kind == MembershipEvent::kDropped) view.drops[event.status].insert(rank);
    if (event.kind == MembershipEvent::kVote) {
      view.votes[rank] = event.value;
      view.round = std::max(view.round, (event.value - 1) / 2);
    }
  }
  // A silent member stays silent even if it is later reported dead, because its side may have
  // decided meanwhile. Its own kClosed does count, because all the events that it knew arrive
  // before that.
  for (const int rank : silent) view.presence[rank] = Presence::kSilent;
  for (const int rank : closed) view.presence[rank] = Presence::kLeft;
  // With both ends of a failed connection, the new group would be broken from the start.
  for (const auto& [low, high] : disconnected) {
    if (!rank_of_.contains(high)) continue;
    const int first = rank_of_.at(low), second = rank_of_.at(high);
    if (view.presence[first] != Presence::kPresent || view.presence[second] != Presence::kPresent)
      continue;
    view.presence[second] = Presence::kCutOff;
    if (second == rank_) view.cut_from.push_back(first);
  }
  if (!view.proposed.empty()) view.round = std::max(view.round, *view.proposed.rbegin());
  return view;
}

bool MembershipConsensus::has_majority_over(const std::vector<int>& side,
                                            const std::vector<int>& rest) const {
  if (side.size() != rest.size()) return side.size() > rest.size();
  const auto member = [&](int rank) { return members_[rank]; };
  return member(std::ranges::min(side, {}, member)) < member(std::ranges::min(rest, {}, member));
}

MembershipConsensus::Step MembershipConsensus::step(
    const std::vector<MembershipEvent>& events) const {
  // A group of one needs no other member, even if this one is excluded.
  if (members_.size() == 1) return {State::kDecided, {0}};
  View view = read(events);
  if (view.is_excluded) return {State::kExcluded};
  if (!view.decided.empty()) return outcome(view, *view.decided.begin());
  if (view.presence[rank_] == Presence::kCutOff) return {State::kCutOff, view.cut_from};
  if (view.presence[rank_] != Presence::kPresent) return {State::kExcluded};

  const std::vector<int> present = view.ranks(Presence::kPresent),
                         silent = view.ranks(Presence::kSilent),
                         cut_off = view.ranks(Presence::kCutOff);
  if (!has_majority_over(joined(present, cut_off), silent)) return {State::kMinority, silent};

  uint64_t round = view.round;
  const auto leader = [&] { return static_cast<int>(round % members_.size()); };
  while (view.presence[leader()] != Presence::kPresent) ++round;
  const bool is_proposed = view.proposed.contains(round);
  const uint64_t vote = is_proposed ? accepted(round) : promised(round);
  if (view.votes[rank_] < vote) {
    return {State::kWaiting, {}, {{MembershipEvent::kVote, members_[rank_], successor_, vote}}};
  }

  std::vector<int> awaited = present;
  std::erase_if(awaited, [&](int rank) { return view.votes[rank] >= vote; });
  if (!awaited.empty()) return {State::kWaiting, awaited};
  // They withdraw as soon as they join, and then count no more.
  if (!has_majority_over(present, joined(silent, cut_off))) return {State::kWaiting, cut_off};
  if (is_proposed)
    return {State::kWaiting, {}, {{MembershipEvent::kDecided, 0, successor_, 0, round}}};
  return leader() == rank_ ? proposal(view, round) : Step{State::kWaiting, {leader()}};
}

// An earlier proposal may have been decided by a member that can no longer say so.
MembershipConsensus::Step MembershipConsensus::proposal(View& view, uint64_t round) const {
  Step step = {State::kWaiting};
  for (int r = 0; r < std::ssize(members_); ++r) {
    const bool drops = view.proposed.empty() ? view.presence[r] != Presence::kPresent
                                             : view.drops[*view.proposed.rbegin()].contains(r);
    if (drops)
      step.to_publish.push_back({MembershipEvent::kDropped, members_[r], successor_, 0, round});
  }
  step.to_publish.push_back({MembershipEvent::kProposed, 0, successor_, 0, round});
  return step;
}

MembershipConsensus::Step MembershipConsensus::outcome(View& view, uint64_t round) const {
  const std::set<int>& dropped = view.drops[round];
  if (dropped.contains(rank_)) {
    return {view.cut_from.empty() ? State::kExcluded : State::kCutOff, view.cut_from};
  }
  Step step = {State::kDecided};
  for (int r = 0; r < std::ssize(members_); ++r) {
    if (!dropped.contains(r)) step.ranks.push_back(r);
  }
  return step;
}

}  // namespace commlib
