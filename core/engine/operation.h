#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "base/clock.h"
#include "collectives/call.h"
#include "engine/record.h"

namespace commlib {

struct Operation;

// A std::function that takes only a pointer's room in the many operations that have none.
class Continuation {
 public:
  using Function = std::function<Task(Operation&)>;

  void operator=(Function function) { function_ = std::make_unique<Function>(std::move(function)); }
  explicit operator bool() const { return static_cast<bool>(function_); }
  Task operator()(Operation& operation) const { return (*function_)(operation); }

 private:
  std::unique_ptr<Function> function_;
};

// A call, with the state that the engine keeps for it.
struct Operation : Call {
  using Call::Call;

  bool requires_last = false;  // it may start only if the collective before it succeeded
  bool is_posted = false;      // it is a PostedOperation, of which the engine is an owner
  // Issued: it is done, or all of it is queued on a device.
  std::atomic<bool> issued = false, done = false;
  uint64_t end_order = 0;  // among its communicator's operations, once it is done
  // Runs once the ranks agree, for a collective that does more than move tensors.
  Continuation continuation;

  // The driver's.
  Operation *older = nullptr, *newer = nullptr;  // among the messages under way
  Task task;
  record::Mark mark;
  Seconds since = 0, checked = 0;
  bool moved = true;  // since the last look at the clock
  bool probed = false;
  bool warned = false;
};

// The operation of a non-blocking call. It lives until it is done, whatever becomes of its request.
// It counts its own owners, which a shared_ptr would do with more memory and atomic instructions.
class PostedOperation : public Operation, public Recycled {
  struct Release {
    void operator()(PostedOperation* operation) const {
      std::atomic<int>& owners = operation->owners_;
      if (owners.load(std::memory_order_acquire) == 1 || --owners == 0) delete operation;
    }
  };

 public:
  using Operation::Operation;
  virtual ~PostedOperation() = default;
  using Owner = std::unique_ptr<PostedOperation, Release>;

  // Only while it has an owner.
  Owner share() {
    ++owners_;
    return Owner(this);
  }
  // The same, before any other thread knows of it.
  Owner share_first() {
    owners_.store(2, std::memory_order_relaxed);
    return Owner(this);
  }

 private:
  std::atomic<int> owners_ = 1;
};

}  // namespace commlib
