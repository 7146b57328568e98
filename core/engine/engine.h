#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "engine/driver.h"

namespace commlib {

struct Callback {
  void (*run)(void*) = nullptr;
  void* context = nullptr;
};

// See commlib_options.
using BeforeWaiting = Callback;

// Decides which thread drives. A caller that waits drives for itself, with no hand-off. A
// background thread, started when it is first needed, drives when no caller does, and ends when it
// has had no work for a while.
// Every member may be called from any thread.
class Engine final : public Node::Listener {
 public:
  using Goal = std::atomic<bool>;

  Engine(Executor& executor, FaultMonitor& monitor, Notifier& notifier, WaitPolicy wait_policy,
         Interrupt interrupt, Log log)
      : monitor_(monitor),
        notifier_(notifier),
        interrupt_(interrupt),
        timeout_(wait_policy.timeout),
        idle_receives_(wait_policy.idle_receives),
        driver_(executor, monitor, notifier, wait_policy, log) {}

  // Returns when the operation is done, and throws only for an interrupt.
  // A probe gives up after `limit`.
  void run(Operation& operation, BeforeWaiting before_waiting = {}, Seconds limit = kForever);
  // Likewise for two messages, which advance side by side.
  void run_both(Operation& send, Operation& receive, BeforeWaiting before_waiting);
  // The caller must be the operation's only owner. See commlib_options for `waits_next`.
  void post(PostedOperation& operation, bool waits_next = false);
  // Likewise, but throws COMMLIB_PENDING after `limit`. `goal` is the operation's `done` or
  // `issued`.
  void wait(Operation& operation, const Goal& goal, Seconds limit);
  // Likewise until `find_done` returns true. `first` is one of the operations that it looks at.
  void wait_until(Operation& first, const std::function<bool()>& find_done, Seconds limit);
  // See commlib_cancel.
  void cancel(Operation& receive, bool waits);
  // See commlib_watch and commlib_unwatch.
  void watch(const Operation& operation, Callback on_end);
  void unwatch(const Operation& operation, void* context);
  // See commlib_await_device.
  void await_device(Seconds limit);
  // The ranks that have not said that they are in the last collective submitted here. It asks them
  // too, so that a later call knows better.
  std::vector<int> probe_progress();
  // Of the operations that are submitted from now on, and have none of their own.
  Seconds timeout() const { return timeout_.load(std::memory_order_relaxed); }
  void set_timeout(Seconds timeout) {
    timeout_.store(timeout);
    idle_receives_.store(false);
  }
  void take_timeout_from(const Engine& other) {
    timeout_.store(other.timeout_);
    idle_receives_.store(other.idle_receives_);
  }
  // See commlib_require_last.
  void require_last();
  // Breaks the communicator from outside any operation.
  void abort(const Error& error);
  // Lets the device finish what it has, and fails all else that is pending. The first call runs
  // `release`, with the last finished collective and whether the communicator was broken, and
  // returns Driver::aborted.
  Error close(const std::function<void(uint64_t, bool)>& release);
  // For the thread that closes.
  bool close_was_interrupted() const { return close_was_interrupted_; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  void on_tick() override;
  void start_background();
  void submit(Operation& operation);
  void enqueue(Operation& operation);
  bool can_start_here() const {
    return !driving_ && inbox_.empty() && cancelled_.empty() && !stop_;
  }
  void start_here(Operation& operation);
  void announce_wait(Lock& lock, BeforeWaiting before_waiting);
  void retire_finished();
  void defer(Lock& lock);
  // Returns false after `limit`.
  bool wait(Lock& lock, Operation& operation, const Goal& goal, Seconds limit);
  void cancel(Lock& lock, Operation& message, bool waits);
  void abort_and_await(Lock& lock, const Operation& operation, const Error& error);
  void report_end(const Operation* operation);
  bool is_interrupted(Lock& lock);
  void drive_or_wait(Lock& lock, const Goal* goal, Seconds limit);
  void drive(Lock& lock, const Goal* goal, Seconds limit);
  void wake_driver();
  void wake_background(bool may_defer = false);
  void serve();
  bool await_work(Lock& lock);
  Error pending(const Operation& operation, Seconds limit) const;
  Error for_caller(Error error) const;

  FaultMonitor& monitor_;
  Notifier& notifier_;
  const Interrupt interrupt_;
  std::atomic<Seconds> timeout_;
  std::atomic<bool> idle_receives_;
  Driver driver_;

  std::mutex mutex_;
  std::condition_variable progress_;  // an operation is done, or nobody drives
  std::condition_variable work_;      // for the background thread
  Queue<Operation> inbox_;
  std::vector<Operation*>
      cancelled_;                 // of the unfinished, those that the driver has yet to be told of
  std::vector<Goal*> any_goals_;  // each is reached when any operation is done
  std::multimap<const Operation*, Callback> watches_;
  uint64_t ended_ = 0;                        // operations
  Error stop_;                                // asks the driver to fail everything
  std::atomic<bool> wake_requested_ = false;  // the driver should come back for what is above
  uint64_t submitted_ = 0;                    // collectives
  uint64_t required_ = 0;                     // the last of them that the next one requires
  uint64_t posted_ = 0;                       // non-blocking calls
  uint64_t waits_ = 0;                        // calls of wait()
  int unfinished_ = 0;
  int callers_ = 0;  // inside wait()
  bool driving_ = false;
  int long_calls_ = 0;      // of the unfinished, those that are more than a brief message
  bool deferring_ = false;  // the background thread, which will then look for work by itself
  std::set<Operation*> on_device_;  // of the unfinished
  bool only_launched_ = false;      // all the unfinished just wait for their device
  Error aborted_;                   // see Driver
  bool closed_ = false;
  bool abort_now_ = false;  // by an interrupt: not even the device is waited for
  bool close_was_interrupted_ = false;
  std::thread background_;
};

}  // namespace commlib
