#include "engine/shrink_protocol.h"

#include "base/text.h"

namespace commlib {

ShrinkProtocol::ShrinkProtocol(Node& node, const Group& group, const Settings& settings)
    : node_(node),
      group_(group),
      settings_(settings),
      consensus_(group.members, group.rank, group.id, successor_) {
  node_.subscribe(*this);
}

ShrinkProtocol::~ShrinkProtocol() { node_.unsubscribe(*this); }

void ShrinkProtocol::on_event() {
  has_events_.store(true);
  notifier_.notify();
}

void ShrinkProtocol::sleep() {
  std::vector<pollfd> none;
  notifier_.arm(Notifier::kNobody);
  if (!has_events_.load()) notifier_.sleep(Interrupt::kEvery, none);
  notifier_.disarm();
}

std::vector<int> ShrinkProtocol::run(Seconds timeout, const std::atomic<bool>& abandoned) {
  const Seconds warning = settings_.wait_policy.warning(timeout);
  const Naming& naming = group_.naming;
  MembershipConsensus::Step step = {MembershipConsensus::State::kWaiting};
  Seconds waited = 0, checked = now();
  for (bool warned = false;; sleep()) {
    if (has_events_.exchange(false)) {
      if (Error failure = node_.failure()) throw failure;
      step = consensus_.step(node_.snapshot({0, group_.id, successor_}));
      if (step.state != MembershipConsensus::State::kWaiting) break;
      for (const MembershipEvent& event : step.to_publish) node_.publish(event);
      if (!step.to_publish.empty()) continue;
    }
    const Seconds moment = now();
    // Not after every event, because an interpreter's interrupt check may be slow.
    if (moment < checked + Interrupt::kEvery / 2) continue;
    waited += std::min(moment - std::exchange(checked, moment), WaitPolicy::kMaxClockGap);
    if (settings_.interrupt.is_due()) throw Error{COMMLIB_INTERRUPTED, "shrink was interrupted"};
    if (abandoned)
      throw Error{COMMLIB_FAILED, "the communicator was closed before shrink finished"};
    if (waited > timeout && !has_events_.load()) {
      throw Error{COMMLIB_TIMEOUT,
                  cat("timed out after ", timeout, " s waiting for ", naming.format(step.ranks),
                      " in shrink", naming.suffix(),
                      "\nEvery living rank must call shrink or close. COMMLIB_TIMEOUT "
                      "sets the limit."),
                  naming.of(step.ranks)};
    }
    if (waited > warning && !std::exchange(warned, true)) {
      settings_.log.for_rank(naming.of(group_.rank))
          .warning("still waiting for ", naming.format(step.ranks), " in shrink", naming.suffix(),
                   " after ", warning, " s");
    }
  }
  if (step.state != MembershipConsensus::State::kDecided) throw excluded_error(step);
  return step.ranks;
}

Error ShrinkProtocol::excluded_error(const MembershipConsensus::Step& step) const {
  const Naming& naming = group_.naming;
  const std::string others = naming.format(step.ranks);
  const std::string cause =
      step.state == MembershipConsensus::State::kMinority
          ? cat(others,
                " did not respond, and may go on as the majority (a tie goes to the "
                "side with the lowest member)")
      : step.state == MembershipConsensus::State::kCutOff
          ? cat("it cannot reach ", others, ", so only the lower member stays")
          : "the others consider it lost";
  return {COMMLIB_PEER_LOST,
          cat("this rank, rank ", naming.of(group_.rank), ", is excluded: ", cause),
          naming.of(step.ranks.empty() ? std::vector{group_.rank} : step.ranks), true};
}

void ShrinkProtocol::withdraw() {
  node_.publish({MembershipEvent::kClosed, group_.members[group_.rank], successor_, 0,
                 MembershipEvent::kFinal});
}

}  // namespace commlib
