#include "engine/succession.h"

#include "base/text.h"

namespace commlib {

Succession::Succession(Node& node, const Group& group, const Settings& settings)
    : node_(node),
      group_(group),
      settings_(settings),
      ballot_(group.members, group.rank, group.id, successor_) {
  node_.subscribe(*this);
}

Succession::~Succession() { node_.unsubscribe(*this); }

void Succession::on_news() {
  news_.store(true);
  doorbell_.ring();
}

void Succession::nap() {
  std::vector<pollfd> none;
  doorbell_.arm(Doorbell::kNobody);
  if (!news_.load()) doorbell_.sleep(Interrupt::kEvery, none);
  doorbell_.disarm();
}

std::vector<int> Succession::settle(const std::atomic<bool>& abandoned) {
  const Patience& patience = settings_.patience;
  Ballot::Step step = {Ballot::State::kWaiting};
  Seconds waited = 0, checked = now();
  for (bool warned = false;; nap()) {
    if (news_.exchange(false)) {
      if (Error failure = node_.failure()) throw failure;
      step = ballot_.step(node_.snapshot({0, group_.id, successor_}));
      if (step.state != Ballot::State::kWaiting) break;
      for (const Fact& fact : step.news) node_.publish(fact);
      if (!step.news.empty()) continue;
    }
    const Seconds moment = now();
    // Not at each piece of news: an interpreter may be slow to answer.
    if (moment < checked + Interrupt::kEvery / 2) continue;
    waited += std::min(moment - std::exchange(checked, moment), Patience::kSuspension);
    if (settings_.interrupt.is_due()) throw Error{COMMLIB_INTERRUPTED, "shrink was interrupted"};
    if (abandoned)
      throw Error{COMMLIB_FAILED, "the communicator was closed before shrink finished"};
    if (waited > patience.timeout && !news_.load()) {
      throw Error{
          COMMLIB_TIMEOUT,
          cat("timed out after ", patience.timeout, " s waiting for ", format_ranks(step.ranks),
              " in shrink\nEvery living rank must call shrink or close. COMMLIB_TIMEOUT "
              "sets the limit."),
          step.ranks};
    }
    if (waited > patience.warning && !std::exchange(warned, true)) {
      Log{settings_.log.level, group_.rank}.warning("still waiting for ", format_ranks(step.ranks),
                                                    " in shrink after ", patience.warning, " s");
    }
  }
  if (step.state != Ballot::State::kDecided) throw exclusion(step);
  for (int& rank : step.ranks) rank = group_.members[rank];
  return step.ranks;
}

Error Succession::exclusion(const Ballot::Step& step) const {
  const std::string others = format_ranks(step.ranks);
  const std::string cause =
      step.state == Ballot::State::kOutnumbered
          ? cat(others,
                " gave no sign of life, and may go on as the majority (a tie goes to the "
                "side with the lowest member)")
      : step.state == Ballot::State::kCutOff
          ? cat("nothing passes between it and ", others, ", so only the lower member stays")
          : "the others gave it up";
  return {COMMLIB_PEER_LOST, cat("this rank, rank ", group_.rank, ", is excluded: ", cause),
          step.ranks.empty() ? std::vector{group_.rank} : step.ranks, true};
}

void Succession::withdraw() {
  node_.publish({Fact::kClosed, group_.members[group_.rank], successor_, 0, Fact::kForGood});
}

}  // namespace commlib
