#include "engine/driver.h"

#include <sched.h>

#include "base/processor.h"
#include "base/text.h"

namespace commlib {
namespace {

// A wait polls this often (some microseconds), then yields until kYieldFor is over, then sleeps.
// Waking a sleeper takes tens of microseconds, which would dominate a shorter wait.
constexpr int kSpins = 128;
constexpr Seconds kYieldFor = 500e-6;
// A device is polled again after this fraction of the time waited so far, or the minimum interval.
constexpr Seconds kMinPollInterval = 50e-6, kPollFraction = 1.0 / 8;
// Checking a message for its timeout takes some tens of nanoseconds. With more than a few, each
// adds this much to the time between two checks of all, which so take a bounded share of the time.
constexpr int kFewMessages = 16;
constexpr Seconds kCheckInterval = 0.5e-6, kLongestCheckInterval = WaitPolicy::kMaxClockGap;

}  // namespace

void Driver::add(Operation& operation) {
  spins_ = 0;
  if (operation.is_collective()) {
    collectives_.push(operation);
  } else {
    add_message(operation);
  }
  if (failure_) return fail(failure_, false);
  try {
    if (!operation.is_collective()) {
      start(operation);
      settle(operation);
    } else if (collectives_.front() == &operation) {
      start(operation);
      // A small call is often over by now.
      if (operation.task.await_ready()) retire_first(finished_);
    }
  } catch (...) {
    fail(current_error(), true);
  }
}

void Driver::cancel(Operation& message) {
  if (failure_ || message.task) return;
  message.gives_up = true;
  message.wake();
}

void Driver::add_message(Operation& message) {
  message.schedule_on(runnable_);
  message.older = std::exchange(newest_message_, &message);
  (message.older ? message.older->newer : oldest_message_) = &message;
}

// After a message has run: it is parked, or will be polled again, or has finished.
void Driver::settle(Operation& message) {
  if (!message.is_running()) return;
  if (!message.task.await_ready()) return message.yield();
  (message.older ? message.older->newer : oldest_message_) = message.newer;
  (message.newer ? message.newer->older : newest_message_) = message.older;
  finished_.push(message);
}

void Driver::start(Operation& operation) {
  operation.mark = monitor_.record().begin(operation);
  if (monitor_.has_faults()) {
    if (Error error = monitor_.check_at_start(operation)) throw error;
  }
  if (operation.requires_last && last_failed_) {
    throw Error{COMMLIB_FAILED,
                "one of the collectives that make up a call failed, so the rest cannot go on\n"
                "The communicator is broken: shrink or close it."};
  }
  operation.task = executor_.start(operation);
  // At once, because the transport may still point into the frames of a task that threw.
  if (operation.task.await_ready()) operation.task.await_resume();
}

// The operations that advance() polls. Any that waits for a device is among them.
template <class Visit>
void Driver::for_polled(Visit visit) const {
  if (!in_flight_.empty()) visit(*in_flight_.front());
  if (!collectives_.empty()) visit(*collectives_.front());
  for (Waiter* each = runnable_.front(); each; each = each->next) {
    visit(static_cast<Operation&>(*each));
  }
}

// Of the operations that have started.
bool Driver::any_current(bool Call::* flag) const {
  for (const Operation* first : {in_flight_.front(), collectives_.front()}) {
    if (first && first->*flag) return true;
  }
  for (const Operation* each = oldest_message_; each; each = each->newer) {
    if (each->*flag) return true;
  }
  return false;
}

bool Driver::has_only_launched() const {
  if (!collectives_.empty()) return false;
  for (const Operation* each = oldest_message_; each; each = each->newer) {
    if (!each->launched) return false;
  }
  return !is_idle();
}

void Driver::retire_first(Queue<Operation>& to) {
  last_finished_ = collectives_.front()->number;
  last_failed_ = static_cast<bool>(collectives_.front()->error);
  to.push(*collectives_.pop());
  if (!collectives_.empty()) start(*collectives_.front());
}

// Returns whether the operation has moved, or its task has ended. Throws what that threw.
bool Driver::poll(Operation& operation) {
  bool moved = !operation.task.await_ready() && operation.fiber.poll();
  operation.moved |= moved;
  if (operation.launched && monitor_.has_faults()) {
    if (Error error = monitor_.check_on_device(operation)) throw error;
  }
  if (operation.task.await_ready()) {
    operation.task.await_resume();
    return true;
  }
  if (operation.launched && !operation.issued.exchange(true)) has_issued_ = moved = true;
  return moved;
}

bool Driver::advance() {
  bool moved = executor_.transport().progress();
  if (Operation* first = collectives_.front()) {
    moved |= poll(*first);
    if (first->task.await_ready()) {
      retire_first(finished_);
    } else if (first->launched) {
      retire_first(in_flight_);
    }
  }
  while (Operation* first = in_flight_.front()) {
    moved |= poll(*first);
    if (!first->task.await_ready()) break;
    finished_.push(*in_flight_.pop());
  }
  // Those that are woken meanwhile wait until the transport has been polled again.
  for (Queue<Waiter> batch = std::exchange(runnable_, {}); !batch.empty();) {
    auto& message = static_cast<Operation&>(*batch.pop());
    message.set_running();
    if (!message.task) {
      const Call::Stage stage = message.stage;
      const bool was_idle = message.may_idle;
      message.task = executor_.start(message);
      if (message.task.await_ready()) message.task.await_resume();
      moved = true;
      message.moved |= message.stage != stage || message.task || message.may_idle != was_idle;
    } else {
      moved |= poll(message);
    }
    settle(message);
  }
  return moved;
}

// Throws if an operation can wait no longer. Returns false if the messages were not due for it.
bool Driver::check_all(Seconds moment, bool any_moved) {
  if (!in_flight_.empty()) check(*in_flight_.front(), moment, any_moved);
  if (!collectives_.empty()) check(*collectives_.front(), moment, any_moved);
  if (oldest_message_ && moment < messages_due_) return false;
  int count = 0;
  for (Operation* each = oldest_message_; each; each = each->newer, ++count) {
    check(*each, moment, any_moved);
  }
  messages_due_ = moment + std::min((count - kFewMessages) * kCheckInterval, kLongestCheckInterval);
  return true;
}

// Returns false once it is time to look at the clock.
bool Driver::spin() {
  if (spins_++ == 0) idle_since_ = kForever;
  if (spins_ > kSpins || wait_policy_.oversubscribed || has_only_launched()) return false;
  relax();
  return true;
}

void Driver::drive(Seconds limit, const std::atomic<bool>& wake_requested) {
  Seconds deadline = kForever;  // set late, so that a quick call never reads the clock
  const auto has_results = [&] { return std::exchange(has_issued_, false) || !finished_.empty(); };
  try {
    for (unsigned pass = 1; !is_idle(); ++pass) {
      const bool moved = advance();
      if (moved) spins_ = 0;
      if (has_results() || wake_requested.load(std::memory_order_relaxed)) return;
      if (moved ? pass % 8 != 0 : spin()) continue;

      const Seconds moment = now();
      const Seconds next_check = check_all(moment, moved) ? kForever : messages_due_;
      looked_ = moment;
      deadline = std::min(deadline, moment + limit);
      if (moment >= deadline) return;
      if (moved) continue;
      idle_since_ = std::min(idle_since_, moment);
      const Seconds idle = moment - idle_since_;
      // Polling a device without pause would slow down the framework's own launches.
      if (idle < kYieldFor && !has_only_launched()) {
        sched_yield();
      } else {
        spins_ = kSpins;
        bool polls = false;
        for_polled([&](const Operation& operation) { polls |= operation.polls_device; });
        const Seconds poll_interval =
            polls ? std::max(kMinPollInterval, idle * kPollFraction) : kForever;
        sleep(std::min(std::min(deadline, next_check) - moment, poll_interval), wake_requested);
        looked_ = now();
        if (has_results()) return;
      }
    }
  } catch (...) {
    fail(current_error(), true);
  }
}

void Driver::sleep(Seconds limit, const std::atomic<bool>& wake_requested) {
  const Operation* first = collectives_.front();
  const int awaited = first ? first->awaited : Notifier::kNobody;
  notifier_.arm(awaited);
  if (advance()) {
    spins_ = 0;
  } else if (!wake_requested.load() && !monitor_.has_events() &&
             (!first || first->awaited == awaited)) {
    sockets_.clear();
    executor_.transport().add_poll_fds(sockets_);
    notifier_.sleep(limit, sockets_);
  }
  notifier_.disarm();
}

// A receive from any source has only to know whether some peer's message may still come.
Reach Driver::reach_for(const Operation& operation) const {
  const Transport& transport = executor_.transport();
  const auto reach = [&](int rank) {
    return operation.avoids_fabric ? transport.private_reach(rank) : transport.reach(rank);
  };
  if (operation.awaited >= 0) return reach(operation.awaited);
  if (!operation.awaits_any_source() || !monitor_.has_faults()) return Reach::kUnknown;
  const auto is_open = [&](int rank) { return reach(rank) == Reach::kOpen; };
  return std::ranges::any_of(monitor_.peers_of(operation), is_open) ? Reach::kOpen
                                                                    : Reach::kUnknown;
}

// Throws if the operation can wait no longer. It is judged as of `looked_`, since it has been
// polled after that. The thread may have been descheduled between that poll and `moment`.
void Driver::check(Operation& operation, Seconds moment, bool any_moved) {
  const Seconds unwatched = moment - std::exchange(operation.checked, moment);
  operation.since += std::max(0.0, unwatched - WaitPolicy::kMaxClockGap);
  if (std::exchange(operation.moved, false)) operation.since = moment;
  const Seconds waited = looked_ - operation.since;
  monitor_.record().await(operation.mark, operation.awaited);
  const Reach reach = reach_for(operation);
  if (monitor_.has_faults() || reach == Reach::kDisconnected || operation.kind == Kind::kConnect) {
    if (Error error = monitor_.check_waiting(operation, looked_, waited, reach)) throw error;
    if (Error error = monitor_.check_dead_shm_peer(operation, any_moved ? 0 : looked_)) throw error;
  }
  const Seconds timeout = operation.options.timeout, warning = wait_policy_.warning(timeout);
  if (waited < warning / 2) return;
  // Probe early, so that the replies have arrived when the warning is due.
  if (operation.is_collective() && !operation.polls_device &&
      !std::exchange(operation.probed, true)) {
    monitor_.probe_progress(operation.number);
    return;
  }
  if (waited < (operation.warned ? timeout : warning)) return;
  if (operation.is_timed_probe && operation.may_idle) return;
  if (operation.warned && operation.may_idle) return;
  time_out(operation);
}

// Warns the first time, and throws the second.
void Driver::time_out(Operation& operation) {
  std::vector<int> ranks;
  if (!operation.polls_device) {
    ranks = operation.is_collective() ? absent() : monitor_.peers_of(operation);
  }
  const std::string awaited = operation.awaits_order   ? "an earlier call on the GPU"
                              : operation.polls_device ? "the GPU"
                                                       : operation.naming->format(ranks);
  if (!std::exchange(operation.warned, true)) {
    return log_.warning("still waiting for ", awaited, " in ", operation.title(), " after ",
                        wait_policy_.warning(operation.options.timeout), " s");
  }
  throw Error{
      COMMLIB_TIMEOUT,
      cat("timed out after ", operation.options.timeout, " s waiting for ", awaited, " in ",
          operation.title(),
          "\nThe communicator is broken: shrink or close it. COMMLIB_TIMEOUT sets the limit, "
          "unless the program has given a timeout."),
      ranks};
}

std::vector<int> Driver::absent() const {
  const Operation& first = *collectives_.front();
  std::vector<int> ranks = executor_.absent();
  if (ranks.empty()) ranks = monitor_.absent(first.number);
  if (ranks.empty() && first.awaited >= 0) ranks = {first.awaited};
  return ranks;
}

void Driver::fail(Error error, bool announce) {
  if (!failure_) {
    failure_ = std::move(error);
    broken_ = announce || has_launched() || any_current(&Call::promised);
    if (announce) {
      monitor_.announce_break(failure_, last_finished_ + 1);
    } else if (broken_) {
      monitor_.announce_early_close(last_finished_ + 1);
    }
    // Only the wait that was interrupted reports the interrupt itself.
    if (failure_.status == COMMLIB_INTERRUPTED) failure_.status = COMMLIB_FAILED;
    executor_.abandon();
    // Its caller may have gone on, and sees the error only at the next call.
    if (has_launched()) {
      aborted_ = failure_;
      aborted_.message.insert(
          0, "calls that were queued on the GPU are aborted, and their results are invalid: ");
      aborted_.reason_size = 0;
      log_.warning(aborted_.message);
    }
  }
  const auto end = [&](Operation& operation) {
    operation.task = {};
    // A bad argument is this rank's own fault, and the more useful error.
    if (!operation.error) operation.error = failure_;
    finished_.push(operation);
  };
  while (Operation* operation = in_flight_.pop()) end(*operation);
  while (Operation* operation = collectives_.pop()) end(*operation);
  runnable_.clear();
  for (; oldest_message_; oldest_message_ = oldest_message_->newer) end(*oldest_message_);
  newest_message_ = nullptr;
}

}  // namespace commlib
