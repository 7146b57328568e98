#include "handler.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include <utility>

#include "round.h"
#include "transfer.h"

namespace commlib::xla {
namespace {

using Failure = std::optional<std::string>;

nb::object last_exception() {
  try {
    python::raise_last_error();
  } catch (const nb::python_error& error) {
    return nb::borrow(error.value());
  }
}

// How far the handler got by itself.
struct Attempt {
  ~Attempt() {
    if (lease) lease->release();
  }

  std::shared_ptr<Lease> lease;
  std::optional<int64_t> number;
  std::optional<std::string> gathered;
  commlib_status status = COMMLIB_OK;
};

bool run_without_python(const CallFrame& frame, void* stream, uint64_t site, const Plan& plan,
                        Attempt& attempt) {
  if (plan.steps_left && *plan.steps_left <= 1) return false;
  attempt.number = plan.lease->acquire(site, plan.is_unnamed);
  if (!attempt.number) return false;
  attempt.lease = plan.lease;

  Round round(plan, *attempt.number);
  if ((attempt.status = round.run(plan.lease->comm()))) return false;
  if (round.is_unanimous()) {
    Transfer transfer(frame, plan, stream);
    attempt.status = transfer.run();
    if (!attempt.status && plan.steps_left) {
      --*plan.steps_left;
      attempt.status = transfer.set_is_due(false);
    }
    if (!attempt.status) return true;
  }
  attempt.gathered = round.gathered(plan.lease->comm());
  return false;
}

Failure negotiate(uint64_t site, const std::shared_ptr<Invocation>& invocation) {
  try {
    return nb::cast<Failure>(registry().negotiate(site, invocation));
  } catch (const nb::python_error& error) {
    // Python runs a pending signal's handler as it enters a function, before any `try` there.
    error.what();  // On Python 3.11, only this makes the value an exception object.
    invocation->error = nb::borrow(error.value());
  }
  invocation->number.reset();
  return nb::cast<Failure>(registry().negotiate(site, invocation));
}

Failure run_with_python(const CallFrame& frame, void* stream, uint64_t site, Attempt& attempt) {
  const nb::gil_scoped_acquire gil;
  const auto invocation = std::make_shared<Invocation>(frame, stream);
  if (attempt.status) invocation->error = last_exception();
  invocation->lease = std::move(attempt.lease);
  invocation->number = attempt.number;
  invocation->gathered = std::move(attempt.gathered);
  Failure failure;
  try {
    failure = negotiate(site, invocation);
  } catch (const std::exception& error) {
    failure = error.what();
  }
  if (invocation->lease) {
    // The negotiator has not taken the round over, so it is no longer in step with the others.
    commlib_break(invocation->lease->comm(), "an interrupt broke the job: call shutdown()");
    invocation->release();
  }
  invocation->error = nb::none();  // whose traceback refers to the invocation
  const nb::gil_scoped_release released;
  invocation->expire();
  return failure;
}

Failure run(const CallFrame& frame, void* stream) {
  const auto& attribute = *static_cast<const Scalar*>(frame.attributes.items[0]);
  const uint64_t site = *static_cast<const uint64_t*>(attribute.value);
  Registry& shared = registry();
  std::shared_ptr<const Plan> plan;
  {
    const std::lock_guard lock(shared.mutex);
    const auto found = shared.plans.find(site);
    if (found != shared.plans.end() && !shared.failure) plan = found->second;
  }
  Attempt attempt;
  if (plan && run_without_python(frame, stream, site, *plan, attempt)) return {};
  return run_with_python(frame, stream, site, attempt);
}

bool describe_handler(const CallFrame& frame) {
  Extension* extension = frame.header.extensions;
  if (!extension || extension->type != kMetadataExtension) return false;
  Metadata& metadata = *reinterpret_cast<MetadataExtension*>(extension)->metadata;
  metadata.version = {kHeader<Version>, kMajorVersion, kMinorVersion};
  metadata.traits = 0;  // so XLA captures no call in a CUDA graph
  return true;
}

Error* handle(const CallFrame& frame, void* stream) {
  Failure failure;
  try {
    failure = run(frame, stream);
  } catch (const std::exception& error) {
    failure = error.what();
  }
  if (!failure) return nullptr;
  {
    const std::lock_guard lock(registry().mutex);
    registry().failure = failure;
  }
  CreateError arguments = {kHeader<CreateError>, failure->c_str(), kUnknownError};
  return frame.api->create_error(&arguments);
}

}  // namespace

template <class Body>
void Invocation::with_transfer(const Plan& plan, Body body) {
  std::optional<commlib_status> status;
  {
    const nb::gil_scoped_release released;
    const std::lock_guard lock(mutex_);
    if (frame_) status = body(Transfer(*frame_, plan, stream_));
  }
  if (!status) python::raise(PyExc_RuntimeError, "XLA has already left this collective");
  python::check(*status);
}

void Invocation::transfer(const Plan& plan) {
  with_transfer(plan, [](Transfer transfer) { return transfer.run(); });
}

void Invocation::set_is_due(const Plan& plan, bool is_due) {
  with_transfer(plan, [=](Transfer transfer) { return transfer.set_is_due(is_due); });
}

void Invocation::release() {
  if (lease) std::exchange(lease, nullptr)->release();
}

void Invocation::expire() {
  const std::lock_guard lock(mutex_);
  frame_ = nullptr;
}

Registry& registry() {
  static auto& only = *new Registry;  // never destroyed, since XLA's threads outlive `exit`
  return only;
}

Error* handle_on_cpu(CallFrame* frame) {
  return describe_handler(*frame) ? nullptr : handle(*frame, nullptr);
}

Error* handle_on_gpu(CallFrame* frame) {
  if (describe_handler(*frame)) return nullptr;
  GetStream arguments = {kHeader<GetStream>, frame->context, nullptr};
  if (Error* error = frame->api->get_stream(&arguments)) return error;
  return handle(*frame, arguments.stream);
}

}  // namespace commlib::xla
