// The function that XLA calls for a collective. It takes the GIL only if it needs the negotiator.
#pragma once

#include <unordered_map>

#include "../errors.h"
#include "abi.h"
#include "plan.h"

namespace commlib::xla {

namespace nb = nanobind;

// One run of a collective that needs Python. It is of no use once the handler has returned.
class Invocation {
 public:
  Invocation(const CallFrame& frame, void* stream) : frame_(&frame), stream_(stream) {}

  // These two raise the core's errors.
  void transfer(const Plan& plan);
  void set_is_due(const Plan& plan, bool is_due);
  // Ends the handler's use of the lease, if it has one.
  void release();
  // Waits for a transfer on another thread, so call it without the GIL.
  void expire();

  // The rest is set if the handler has entered a round, which the negotiator has to finish.
  std::shared_ptr<Lease> lease;
  std::optional<int64_t> number;
  std::optional<std::string> gathered;  // unless the round failed
  // Of the round, or else of the transfer. Without a number, it is what a signal's handler raised.
  nb::object error = nb::none();

 private:
  template <class Body>
  void with_transfer(const Plan& plan, Body body);

  std::mutex mutex_;
  const CallFrame* frame_;
  void* const stream_;
};

// What all compiled functions of the process share.
struct Registry {
  std::mutex mutex;
  std::unordered_map<uint64_t, std::shared_ptr<const Plan>> plans;  // by call site
  // While this is set, every collective fails with it.
  std::optional<std::string> failure;
  // Takes a call site and an Invocation, and returns None or the message of an error.
  nb::handle negotiate;
};

Registry& registry();

Error* handle_on_cpu(CallFrame* frame);
Error* handle_on_gpu(CallFrame* frame);

}  // namespace commlib::xla
