#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "base/clock.h"
#include "collectives/call.h"
#include "engine/record.h"

namespace commlib {

// A call, with the state that the engine keeps for it.
struct Operation : Call {
  using Call::Call;

  // Runs once the ranks agree, for a collective that does more than move tensors.
  std::function<Task(Operation&)> continuation;
  bool requires_last = false;  // it may start only if the collective before it succeeded
  // Keeps a non-blocking operation alive until it is done, whatever becomes of its request.
  std::shared_ptr<Operation> self;
  // Issued: it is done, or all of it is queued on a device.
  std::atomic<bool> issued = false, done = false;

  // The driver's.
  Operation* next = nullptr;
  Task task;
  record::Mark mark;
  bool moved = true;  // since the last look at the clock
  Seconds since = 0, checked = 0;
  bool probed = false;
  bool warned = false;
};

}  // namespace commlib
