#include "communicator.h"

#include <string>

#include "arguments.h"

namespace commlib::python {

namespace {

// A PendingCall is too large for malloc's per-thread cache. The GIL guards these.
void* spare_pendings[128];
size_t spare_count = 0;

}  // namespace

void* Pending::operator new(size_t size) {
  void* memory = PyMem_Malloc(size);
  return memory ? memory : throw std::bad_alloc();
}

void Pending::operator delete(void* memory) { PyMem_Free(memory); }

nb::object Pending::finish() {
  if (!is_on_device() || commlib_done(request)) keeper.reset();
  return value.is_valid() ? value : nb::none();
}

void* PendingCall::operator new(size_t size) {
  return spare_count ? spare_pendings[--spare_count] : ::operator new(size);
}

void PendingCall::operator delete(void* memory) {
  if (spare_count == std::size(spare_pendings)) return ::operator delete(memory);
  spare_pendings[spare_count++] = memory;
}

void PendingCall::borrow(nb::handle x, nb::handle target) {
  in.borrow(x, "x", false);
  options.label = in.label();
  if (target.is_none()) return;
  in_place = target.is(x) && in.make_writable();
  if (!in_place) out.borrow(target, "out", true);
  value = nb::borrow(target);
}

void PendingCall::find_device() {
  device = result.device = in.device().is_valid() ? in.device() : out.device();
  options.stream = stream();
}

nb::object PendingCall::finish() {
  if (options.agree_only) {
    return nb::make_tuple(result.take(0), in.get() ? in.label() : result.label(), rows);
  }
  if (!value.is_valid()) value = result.take(in.get() ? std::optional(in.label()) : std::nullopt);
  if (variable.is_valid()) {
    variable.attr("assign")(value);
    value = std::move(variable);
  }
  if (!request || commlib_done(request)) {
    in.release();
    out.release();
    result.on_device.release();
  }
  return value;
}

Communicator::~Communicator() {
  const nb::error_scope in_flight;
  commlib_close(comm_);
  if (PyErr_Occurred()) PyErr_WriteUnraisable(nullptr);
  sweep(host_orphans_);
  sweep(device_orphans_);
  // What is left was aborted, and the device may still be using its tensors, so they are leaked.
  for (auto& each : device_orphans_.pending) each.release();
  commlib_destroy(comm_);
}

void Communicator::close() {
  const commlib_status status = without_gil([&] { return commlib_close(comm_); });
  closed_ = true;
  if (PyErr_Occurred()) throw nb::python_error();
  // Or a job whose last results were aborted would end as if all were well.
  if (!has_raised_break_) check(status);
  sweep(host_orphans_);
  sweep(device_orphans_);
  flush_log();
}

void Communicator::reject(const char* reason, bool wait) {
  without_gil([&] { return commlib_reject(comm_, reason, wait); });
  if (PyErr_Occurred()) throw nb::python_error();
}

commlib_status Communicator::abort(const char* reason) {
  return without_gil([&] { return commlib_break(comm_, reason); });
}

nb::object Communicator::wait(Pending& pending, double limit) {
  void* const stream = pending.stream();
  const auto wait = [&] { return commlib_wait_on(pending.request, limit, stream); };
  // Even when it is done, a call on a device may have to wait for a last copy.
  const bool is_quick = commlib_done(pending.request) && !pending.is_on_device();
  const commlib_status status = is_quick ? wait() : without_gil(wait);
  pending.reported |= status != COMMLIB_PENDING;
  check(status);
  return pending.finish();
}

double Communicator::call_timeout() const {
  if (call_timeouts_.empty()) return 0;
  const auto found = call_timeouts_.find(PyThread_get_thread_ident());
  return found == call_timeouts_.end() ? 0 : found->second;
}

void Communicator::set_call_timeout(nb::handle timeout) {
  if (const double limit = to_limit(timeout); limit > 0) {
    call_timeouts_[PyThread_get_thread_ident()] = limit;
  } else {
    call_timeouts_.erase(PyThread_get_thread_ident());
  }
}

void Communicator::set_private(bool is_private) {
  if (is_private) {
    private_threads_.insert(PyThread_get_thread_ident());
  } else {
    private_threads_.erase(PyThread_get_thread_ident());
  }
}

void Communicator::await_device(nb::handle timeout) {
  const double limit = to_limit(timeout);
  check(without_gil([&] { return commlib_await_device(comm_, limit); }));
  sweep_devices();
}

void Communicator::adopt(std::unique_ptr<Pending> orphan) {
  if (orphan->reported && !orphan->is_on_device() && commlib_done(orphan->request)) return;
  orphan->drop_result();
  Orphans& orphans = orphan->is_on_device() ? device_orphans_ : host_orphans_;
  orphans.pending.push_back(std::move(orphan));
  if (orphans.pending.size() > 2 * orphans.swept_to) sweep(orphans);
}

void Communicator::sweep(Orphans& orphans) {
  // Releasing a tensor can run any Python code, even this function.
  for (auto& each : std::exchange(orphans.pending, {})) {
    if (!commlib_done(each->request)) {
      orphans.pending.push_back(std::move(each));
    } else if (!each->reported &&
               commlib_wait_on(each->request, 0, COMMLIB_NO_STREAM) == COMMLIB_MISMATCH) {
      // Any other failure breaks the communicator, and so is not missed.
      const std::string text = commlib_last_error()->message;
      queue_log_record(nullptr, COMMLIB_LOG_WARNING, rank_,
                       ("a request that nobody waited for failed: " + text).c_str());
    }
  }
  orphans.swept_to = orphans.pending.size();
}

}  // namespace commlib::python
