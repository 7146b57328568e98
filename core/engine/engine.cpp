#include "engine/engine.h"

#include "base/text.h"
#include "base/thread.h"

namespace commlib {
namespace {

constexpr Seconds kSlice = Interrupt::kEvery;
// A call on tensors up to this many bytes is over in microseconds, if the peers are there.
constexpr size_t kBrief = 64 << 10;
// How long the background thread leaves brief messages to their caller, who is likely to post more
// and then wait. To share a core with it costs several times as much as such a message.
constexpr std::chrono::microseconds kDeferFor{100};
// That time doubles up to this while the caller goes on posting and waiting.
constexpr std::chrono::microseconds kLongestDeferral{1000};
// How often it looks at calls that only wait for their device. In between, the next caller can
// drive at once, and need wake nobody.
constexpr std::chrono::microseconds kDevicePollInterval{1000};

// How long it waits for more work before it ends. In a process with more than kManyThreads of them,
// most communicators are used too seldom to be worth one.
constexpr std::chrono::microseconds kLinger{1'000'000}, kShortLinger{1000};
constexpr int kManyThreads = 16;
std::atomic<int> background_threads = 0;

bool is_brief(const Operation& operation) {
  return operation.in.bytes() + operation.out.bytes() <= kBrief;
}

bool is_brief_message(const Operation& operation) {
  return !operation.is_collective() && !operation.device && is_brief(operation);
}

}  // namespace

void Engine::submit(Operation& operation) {
  if (closed_) throw Error{COMMLIB_FAILED, "the communicator is closed"};
  operation.naming = &monitor_.naming();
  if (operation.is_collective()) {
    operation.requires_last = required_ == submitted_;
    monitor_.enter(operation.number = ++submitted_);
  }
  if (operation.is_receiving() && operation.tag != COMMLIB_LIBRARY_TAG) {
    operation.may_idle =
        operation.is_timed_probe ||
        (!operation.options.timeout && idle_receives_.load(std::memory_order_relaxed));
  }
  if (!operation.options.timeout) operation.options.timeout = timeout();
  ++unfinished_;
  only_launched_ = false;
  long_calls_ += operation.is_long = !is_brief_message(operation);
}

void Engine::enqueue(Operation& operation) {
  inbox_.push(operation);
  wake_driver();
}

// For a brief call. It polls nothing, and so need not give up the lock.
void Engine::start_here(Operation& operation) {
  driver_.add(operation);
  retire_finished();
}

void Engine::wake_driver() {
  if (!driving_) return;
  wake_requested_.store(true);
  notifier_.notify();
}

void Engine::run(Operation& operation, BeforeWaiting before_waiting, Seconds limit) {
  Lock lock(mutex_);
  operation.is_timed_probe = limit < kForever;
  operation.gives_up = limit == 0;
  submit(operation);
  const bool starts_here =
      can_start_here() && unfinished_ == 1 && is_brief(operation) && before_waiting.run;
  if (starts_here) {
    start_here(operation);
    if (unfinished_) drive(lock, nullptr, 0);
    if (operation.done && !unfinished_) return;
  } else {
    enqueue(operation);
  }
  announce_wait(lock, before_waiting);
  if (!wait(lock, operation, operation.done, limit)) cancel(lock, operation, true);
}

void Engine::run_both(Operation& send, Operation& receive, BeforeWaiting before_waiting) {
  Lock lock(mutex_);
  submit(send);
  submit(receive);
  if (can_start_here() && unfinished_ == 2 && is_brief(send) && is_brief(receive) &&
      before_waiting.run) {
    driver_.add(send);
    start_here(receive);
    if (unfinished_) drive(lock, nullptr, 0);
    if (!unfinished_) return;
  } else {
    inbox_.push(send);
    enqueue(receive);
  }
  announce_wait(lock, before_waiting);
  try {
    wait(lock, receive, receive.done, kForever);
  } catch (const Error& error) {
    // The caller is about to have its tensor back.
    abort_and_await(lock, send, error);
    throw;
  }
  if (!send.done) wait(lock, send, send.done, kForever);
}

void Engine::announce_wait(Lock& lock, BeforeWaiting before_waiting) {
  if (!before_waiting.run) return;
  lock.unlock();
  before_waiting.run(before_waiting.context);
  lock.lock();
}

// Breaks the communicator, unless the operation is done already.
void Engine::abort_and_await(Lock& lock, const Operation& operation, const Error& error) {
  if (!operation.done && !stop_) stop_ = error;
  abort_now_ |= !operation.done;
  wake_driver();
  while (!operation.done) drive_or_wait(lock, &operation.done, kSlice);
}

void Engine::post(PostedOperation& operation, bool waits_next) {
  Lock lock(mutex_);
  start_background();
  ++posted_;
  submit(operation);
  operation.share_first().release();
  operation.is_posted = true;
  if (operation.device) on_device_.insert(&operation);
  if (can_start_here() && !waits_next && is_brief_message(operation)) {
    start_here(operation);
  } else {
    enqueue(operation);
  }
  if (unfinished_ && !driving_) wake_background(waits_next);
}

void Engine::start_background() {
  if (closed_ || background_.joinable()) return;
  background_ = start_thread("commlib-drive", [this] {
    ++background_threads;
    serve();
    --background_threads;
  });
}

// A caller can be stuck in its interrupt callback, as when another thread holds the GIL. Its call
// must still make progress, and warn of a stall.
void Engine::on_tick() {
  // Only a try, because other threads lock the node while they hold this mutex.
  const Lock lock(mutex_, std::try_to_lock);
  if (!lock || !unfinished_ || callers_ || driving_) return;
  try {
    start_background();
    wake_background();
  } catch (const std::exception&) {
    // With no thread, the call goes on when its caller returns.
  }
}

void Engine::wake_background(bool may_defer) {
  // Whoever watches a request will not come to drive.
  may_defer |= (!long_calls_ && watches_.empty()) || only_launched_;
  if (may_defer && deferring_) return;
  deferring_ = may_defer;
  work_.notify_one();
}

void Engine::wait(Operation& operation, const Goal& goal, Seconds limit) {
  Lock lock(mutex_);
  if (!wait(lock, operation, goal, limit)) throw pending(operation, limit);
}

void Engine::wait_until(Operation& first, const std::function<bool()>& find_done, Seconds limit) {
  Lock lock(mutex_);
  Goal any_done = false;
  any_goals_.push_back(&any_done);
  const auto forget = [&](Goal* goal) { std::erase(any_goals_, goal); };
  const std::unique_ptr<Goal, decltype(forget)> registered(&any_done, forget);
  const Seconds end = limit < kForever ? now() + limit : kForever;
  for (Seconds left = limit; !find_done(); any_done = false) {
    if (left < 0 || !wait(lock, first, any_done, left)) {
      throw Error{COMMLIB_PENDING, cat("no request is done after ", limit, " s",
                                       "\nThey go on, and can be waited for again.")};
    }
    if (limit < kForever) left = end - now();
  }
}

void Engine::cancel(Operation& receive, bool waits) {
  Lock lock(mutex_);
  cancel(lock, receive, waits);
}

void Engine::cancel(Lock& lock, Operation& message, bool waits) {
  if (message.done) return;
  cancelled_.push_back(&message);
  wake_driver();
  if (waits) {
    wait(lock, message, message.done, kForever);
  } else if (!driving_) {
    drive(lock, nullptr, 0);
    if (unfinished_) wake_background();
  }
}

void Engine::watch(const Operation& operation, Callback on_end) {
  const Lock lock(mutex_);
  if (operation.done) return on_end.run(on_end.context);
  watches_.emplace(&operation, on_end);
  if (!driving_) wake_background();
}

void Engine::unwatch(const Operation& operation, void* context) {
  const Lock lock(mutex_);
  for (auto [each, end] = watches_.equal_range(&operation); each != end;) {
    each = each->second.context == context ? watches_.erase(each) : std::next(each);
  }
}

// The operation may be gone already, so only its address is used.
void Engine::report_end(const Operation* operation) {
  for (Goal* goal : any_goals_) goal->store(true);
  if (!cancelled_.empty()) std::erase(cancelled_, operation);
  while (!watches_.empty()) {
    const auto watch = watches_.extract(operation);
    if (!watch) break;
    watch.mapped().run(watch.mapped().context);
  }
}

bool Engine::is_interrupted(Lock& lock) {
  // Nothing is held here, so that a signal handler may use the communicator, or close it.
  lock.unlock();
  const bool interrupted = interrupt_.is_due();
  lock.lock();
  return interrupted;
}

bool Engine::wait(Lock& lock, Operation& operation, const Goal& goal, Seconds limit) {
  struct Caller {
    Engine& engine;
    ~Caller() {
      if (!--engine.callers_ && engine.unfinished_) engine.wake_background();
    }
  } const caller{*this};
  ++callers_;
  ++waits_;
  const Seconds start = limit < kForever ? now() : 0;
  bool probed = !operation.is_collective();
  for (Seconds left = limit; !goal;) {
    drive_or_wait(lock, &goal, std::min(kSlice, probed ? left : left / 2));
    if (goal) break;

    // A signal handler can take any time, and a device's calls must be polled meanwhile.
    if (!--callers_ && !on_device_.empty()) wake_background(true);
    const bool interrupted = is_interrupted(lock);
    ++callers_;
    if (interrupted) {
      const Error error = {COMMLIB_INTERRUPTED, "an interrupt broke the communicator: close it"};
      abort_and_await(lock, operation, error);
      throw error;
    }
    if (limit == kForever) continue;
    // The call is pending only if an attempt that began after the deadline has not finished it.
    const bool was_last_attempt = left <= 0;
    left = std::max(0.0, start + limit - now());
    if (!probed && left <= limit / 2) {
      probed = true;
      if (!closed_) monitor_.probe_progress(operation.number);
    }
    if (was_last_attempt && !goal && !closed_) return false;
  }
  return true;
}

void Engine::await_device(Seconds limit) {
  Lock lock(mutex_);
  std::vector<PostedOperation::Owner> queued;
  for (Operation* operation : on_device_) {
    if (operation->issued) queued.push_back(static_cast<PostedOperation*>(operation)->share());
  }
  const Seconds end = now() + limit;
  for (const auto& operation : queued) {
    const Seconds left = std::max(0.0, end - now());
    if (!wait(lock, *operation, operation->done, left)) throw pending(*operation, left);
  }
  if (aborted_) throw aborted_;
}

std::vector<int> Engine::probe_progress() {
  const Lock lock(mutex_);
  if (closed_) return {};
  monitor_.probe_progress(submitted_);
  return monitor_.absent(submitted_);
}

void Engine::require_last() {
  const Lock lock(mutex_);
  required_ = submitted_;
}

void Engine::abort(const Error& error) {
  Lock lock(mutex_);
  if (closed_) return;
  if (!stop_) stop_ = error;
  abort_now_ = true;
  wake_driver();
  // A driver that is just leaving has not seen it.
  progress_.wait_for(lock, std::chrono::duration<Seconds>(kSlice), [&] { return !driving_; });
  if (!driving_ && !closed_) drive(lock, nullptr, 0);
  if (unfinished_) wake_background();
}

Error Engine::pending(const Operation& operation, Seconds limit) const {
  if (operation.issued) {
    return {COMMLIB_PENDING,
            cat(operation.name(), operation.naming->suffix(), " is not done on the GPU yet",
                "\nIt goes on, and can be waited for again.")};
  }
  const std::vector<int> ranks =
      operation.is_collective() ? monitor_.absent(operation.number) : monitor_.peers_of(operation);
  return {COMMLIB_PENDING,
          cat(operation.name(), operation.naming->suffix(), " is not done after ", limit, " s",
              ranks.empty() ? "" : ", and waits for " + operation.naming->format(ranks),
              "\nIt goes on, and can be waited for again."),
          operation.naming->of(ranks)};
}

// Below the engine, an error lists ranks by their numbers in the communicator.
Error Engine::for_caller(Error error) const {
  error.ranks = monitor_.naming().of(std::move(error.ranks));
  return error;
}

void Engine::drive_or_wait(Lock& lock, const Goal* goal, Seconds limit) {
  if (!driving_) return drive(lock, goal, limit);
  progress_.wait_for(lock, std::chrono::duration<Seconds>(limit),
                     [&] { return !driving_ || (goal && *goal); });
}

// Drives once: until an operation is done, something is submitted, or `limit` is over.
void Engine::drive(Lock& lock, const Goal* goal, Seconds limit) {
  driving_ = true;
  wake_requested_.store(false, std::memory_order_relaxed);
  Queue<Operation> arrivals = std::exchange(inbox_, {});
  const std::vector<Operation*> cancelled = std::exchange(cancelled_, {});
  const bool stopping = static_cast<bool>(stop_), closing = closed_, abort_now = abort_now_;
  lock.unlock();

  // `stop_` never changes once it is set.
  if (stopping && (abort_now || !driver_.has_launched())) driver_.fail(stop_, !closing);
  while (Operation* operation = arrivals.pop()) driver_.add(*operation);
  for (Operation* message : cancelled) driver_.cancel(*message);
  if (driver_.finished().empty()) driver_.drive(limit, wake_requested_);

  lock.lock();
  retire_finished();
  driving_ = false;
  if (callers_ > (goal ? 1 : 0) || closed_) progress_.notify_all();
}

void Engine::retire_finished() {
  while (Operation* operation = driver_.finished().pop()) {
    operation->task = {};
    operation->envelope.clear();
    long_calls_ -= operation->is_long;
    if (operation->device) {
      operation->device->release_ticket();
      on_device_.erase(operation);
      if (!aborted_) aborted_ = for_caller(driver_.aborted());
    }
    monitor_.record().end(operation->mark, operation->error);
    if (operation->error) operation->error = for_caller(std::move(operation->error));
    const PostedOperation::Owner kept(
        operation->is_posted ? static_cast<PostedOperation*>(operation) : nullptr);
    operation->end_order = ++ended_;
    // In this order, so that whoever sees `issued` also sees a failure.
    operation->done.store(true, std::memory_order_release);
    if (kept) operation->issued.store(true, std::memory_order_release);
    --unfinished_;
    if (!any_goals_.empty() || !cancelled_.empty() || !watches_.empty()) report_end(operation);
  }
  only_launched_ = !on_device_.empty() && inbox_.empty() && driver_.has_only_launched();
}

void Engine::serve() {
  Lock lock(mutex_);
  while (!closed_) {
    if (deferring_) {
      defer(lock);
    } else if (unfinished_ && !callers_ && !driving_) {
      drive(lock, nullptr, only_launched_ ? 0 : kSlice);
      deferring_ |= only_launched_;
    } else if (!await_work(lock)) {
      return background_.detach();
    }
  }
}

// A caller that keeps posting and waiting drives for itself, and each look would take its core.
void Engine::defer(Lock& lock) {
  for (auto pause = kDeferFor;; pause = std::min(2 * pause, kLongestDeferral)) {
    const uint64_t posted = posted_, waits = waits_;
    const bool is_needed = work_.wait_for(lock, on_device_.empty() ? pause : kDevicePollInterval,
                                          [&] { return !deferring_ || closed_; });
    if (is_needed || long_calls_ || posted_ == posted || waits_ == waits) break;
  }
  deferring_ = false;
}

// Returns false if the thread is no longer needed. The next non-blocking call starts another.
bool Engine::await_work(Lock& lock) {
  const uint64_t seen = posted_;
  work_.wait_for(lock, background_threads > kManyThreads ? kShortLinger : kLinger);
  return posted_ != seen || unfinished_ || deferring_ || closed_;
}

Error Engine::close(const std::function<void(uint64_t, bool)>& release) {
  Lock lock(mutex_);
  if (std::exchange(closed_, true)) return {};
  if (!stop_) stop_ = {COMMLIB_FAILED, "the communicator was closed before the call finished"};
  wake_driver();
  work_.notify_one();
  while (driving_ || unfinished_) {
    drive_or_wait(lock, nullptr, kSlice);
    if (unfinished_ && !abort_now_ && is_interrupted(lock))
      abort_now_ = close_was_interrupted_ = true;
  }
  lock.unlock();
  if (background_.joinable()) background_.join();
  const Error aborted = for_caller(driver_.aborted());
  release(driver_.last_finished(), driver_.is_broken());
  return aborted;
}

}  // namespace commlib
