#pragma once

#include <atomic>
#include <vector>

#include "base/notifier.h"
#include "control/group.h"
#include "control/membership_consensus.h"
#include "control/node.h"
#include "engine/settings.h"

namespace commlib {

// Runs the consensus on a group's survivors for one rank, on the caller's thread.
class ShrinkProtocol final : Node::Listener {
 public:
  ShrinkProtocol(Node& node, const Group& group, const Settings& settings);
  ~ShrinkProtocol();

  // Returns the ranks that go on, in their old order. It throws if this rank is not among them,
  // after `timeout`, for an interrupt, and once `abandoned` is set.
  std::vector<int> run(Seconds timeout, const std::atomic<bool>& abandoned);
  // After any failure. The others then wait no longer for this rank, even if they have chosen it.
  void withdraw();

 private:
  void on_event() override;
  void sleep();
  Error excluded_error(const MembershipConsensus::Step& step) const;

  Node& node_;
  const Group& group_;
  const Settings& settings_;
  const uint64_t successor_ = successor_of(group_.id);
  const MembershipConsensus consensus_;
  Notifier notifier_;
  std::atomic<bool> has_events_ = true;
};

}  // namespace commlib
