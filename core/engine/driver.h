#pragma once

#include <vector>

#include "base/log.h"
#include "base/queue.h"
#include "engine/fault_monitor.h"
#include "engine/operation.h"
#include "engine/settings.h"
#include "transport/transport.h"

namespace commlib {

// What the driver needs of a communicator.
class Executor {
 public:
  // A send or receive that parks and returns no task is started again when it is woken.
  virtual Task start(Operation& operation) = 0;
  virtual Transport& transport() = 0;
  // The ranks that have not reached the collective under way, where that can be seen directly.
  virtual std::vector<int> absent() const = 0;
  // After this, and once its task is destroyed, nothing touches an operation's tensors.
  virtual void abandon() = 0;

 protected:
  ~Executor() = default;
};

// Advances the operations of one communicator: its collectives in order, and sends and receives
// beside them. A message that waits for the transport is parked, and costs nothing until it is
// woken. A collective that is queued on a device lets the next one start. It spins, sleeps,
// and checks for timeouts and failed peers. One thread at a time.
class Driver {
 public:
  Driver(Executor& executor, FaultMonitor& monitor, Notifier& notifier, WaitPolicy wait_policy,
         Log log)
      : executor_(executor),
        monitor_(monitor),
        notifier_(notifier),
        wait_policy_(wait_policy),
        log_(log) {}

  void add(Operation& operation);
  // Has a receive or a probe that was added end, unless it is matched already.
  void cancel(Operation& message);
  // Returns when an operation has finished or is issued, when `wake_requested` is set, or after
  // about `limit`.
  void drive(Seconds limit, const std::atomic<bool>& wake_requested);
  // Ends every operation, now and from now on. `announce` breaks the other ranks too, and so does
  // any failure that would leave their devices waiting.
  void fail(Error error, bool announce);
  // The ranks that the first collective is waiting for.
  std::vector<int> absent() const;

  bool is_broken() const { return broken_; }
  bool is_idle() const { return collectives_.empty() && !oldest_message_ && in_flight_.empty(); }
  // Whether a device has work whose caller may think it safely done.
  bool has_launched() const { return any_current(&Call::launched); }
  // Whether such work is all that there is.
  bool has_only_launched() const;
  // Why such work was aborted, if it was.
  const Error& aborted() const { return aborted_; }
  Queue<Operation>& finished() { return finished_; }
  uint64_t last_finished() const { return last_finished_; }

 private:
  void start(Operation& operation);
  void retire_first(Queue<Operation>& to);
  void add_message(Operation& message);
  void settle(Operation& message);
  bool poll(Operation& operation);
  bool advance();
  bool check_all(Seconds moment, bool any_moved);
  bool spin();
  Reach reach_for(const Operation& operation) const;
  void check(Operation& operation, Seconds moment, bool any_moved);
  bool any_current(bool Call::* flag) const;
  void time_out(Operation& operation);
  template <class Visit>
  void for_polled(Visit visit) const;
  void sleep(Seconds limit, const std::atomic<bool>& wake_requested);

  Executor& executor_;
  FaultMonitor& monitor_;
  Notifier& notifier_;
  const WaitPolicy wait_policy_;
  const Log log_;
  Queue<Operation> collectives_, finished_;
  Operation *oldest_message_ = nullptr, *newest_message_ = nullptr;  // of all that are under way
  Queue<Waiter> runnable_;                                           // those that are not parked
  Seconds messages_due_ = 0;                                         // when they are checked next
  Queue<Operation> in_flight_;  // launched collectives, which finish in order
  bool has_issued_ = false;     // since drive() last returned
  uint64_t last_finished_ = 0;  // collective
  bool last_failed_ = false;
  Error failure_, aborted_;
  bool broken_ = false;  // by a failure other than closing
  int spins_ = 0;
  Seconds idle_since_ = 0;
  Seconds looked_ = 0;  // at the clock, which was before the latest advance()
  std::vector<pollfd> sockets_;
};

}  // namespace commlib
