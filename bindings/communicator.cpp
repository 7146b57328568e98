#include "communicator.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <climits>
#include <string>
#include <tuple>

#include "docstrings.h"
#include "imports.h"
#include "method.h"
#include "request.h"
#include "torch_calls.h"

namespace commlib::python {

namespace {

// A PendingCall is too large for malloc's per-thread cache. The GIL guards these.
void* spare_pendings[128];
size_t spare_count = 0;

}  // namespace

double to_limit(nb::handle timeout) {
  const double limit = timeout.is_none() ? -1 : PyFloat_AsDouble(timeout.ptr());
  if (!timeout.is_none() && !(limit >= 0)) {
    raise(PyErr_Occurred() ? PyExc_TypeError : PyExc_ValueError,
          "timeout must be None or a number of seconds that is not negative");
  }
  return limit;
}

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

namespace {

int64_t to_integer(nb::handle value, const char* name, int64_t limit = INT_MAX) {
  const bool is_int = PyLong_CheckExact(value.ptr());
  if (!is_int && !PyIndex_Check(value.ptr())) {
    raise(PyExc_TypeError, "%s must be an integer, not %R", name, value.ptr());
  }
  int overflow = 0;
  int64_t number = is_int ? PyLong_AsLongAndOverflow(value.ptr(), &overflow) : 0;
  if (!is_int || overflow) number = PyNumber_AsSsize_t(value.ptr(), nullptr);
  if (number == -1 && PyErr_Occurred()) throw nb::python_error();
  if (number > limit || number < -limit) {
    raise(PyExc_ValueError, "%s is out of range: %R", name, value.ptr());
  }
  return number;
}

int to_int(nb::handle value, const char* name) { return static_cast<int>(to_integer(value, name)); }

// commlib.ANY is no number, so that a rank which was computed wrongly is never taken for it.
enum class Wildcard { kAny };
nb::handle any_source;

// By commlib_op. They are interned, as the same words are in a caller's source.
const std::array<nb::handle, 5>& op_names() {
  const auto intern = PyUnicode_InternFromString;
  static const std::array<nb::handle, 5> names = {intern("sum"), intern("mean"), intern("min"),
                                                  intern("max"), intern("prod")};
  return names;
}

int to_op(nb::handle value) {
  const auto& names = op_names();
  for (int op = 0; op < std::ssize(names); ++op) {
    if (value.is(names[op])) return op;
  }
  const bool is_text = PyUnicode_Check(value.ptr());
  for (int op = 0; is_text && op < std::ssize(names); ++op) {
    if (value.equal(names[op])) return op;
  }
  raise(is_text ? PyExc_ValueError : PyExc_TypeError,
        "op must be 'sum', 'mean', 'min', 'max' or 'prod', not %R", value.ptr());
}

const int64_t* to_splits(Communicator& comm, nb::handle given, const char* name, const char* each,
                         std::vector<int64_t>& rows) {
  const int size = commlib_size(comm.get());
  const Py_ssize_t length = PyObject_Size(given.ptr());
  if (length != size) {
    raise(length < 0 ? PyExc_TypeError : PyExc_ValueError,
          "%s must have a number of rows for each of the %d ranks", name, size);
  }
  for (int r = 0; r < size; ++r) {
    rows.push_back(to_integer(nb::object(given[nb::int_(r)]), each, INT64_MAX));
  }
  return rows.data();
}

void read_out_splits(Communicator& comm, PendingCall& pending, nb::handle given) {
  if (given.is_none()) return;
  pending.options.out_splits =
      to_splits(comm, given, "out_splits", "each of out_splits", pending.out_splits);
}

// Each of these reads a call's arguments into `p`, and returns what makes the call.
using H = nb::handle;

auto allreduce(Communicator& c, PendingCall& p, H x, H op, H out) {
  p.borrow(x, out);
  return [&, op = to_op(op)] {
    return commlib_allreduce(c.get(), p.in.get(), p.output(), op, &p.options);
  };
}

auto reduce(Communicator& c, PendingCall& p, H x, H op, H root_rank, H out) {
  const int root = to_int(root_rank, "root");
  p.borrow(x, root == c.rank() ? out : nb::none());
  return [&, root, op = to_op(op)] {
    return commlib_reduce(c.get(), p.in.get(), p.output(), op, root, &p.options);
  };
}

auto reduce_scatter(Communicator& c, PendingCall& p, H x, H op, H out) {
  p.borrow(x, out);
  return [&, op = to_op(op)] {
    return commlib_reduce_scatter(c.get(), p.in.get(), p.output(), op, &p.options);
  };
}

auto broadcast(Communicator& c, PendingCall& p, H x, H root_rank) {
  const int root = to_int(root_rank, "root");
  p.borrow(x, nb::none());
  if (p.in.is_mutable()) {
    if (root != c.rank() && !p.in.make_writable()) p.in.borrow(x, "x", true);
    p.in_place = true;
    p.value = nb::borrow(x);
  } else if (nb::hasattr(x, "assign")) {
    p.variable = nb::borrow(x);
  }
  return [&, root] { return commlib_broadcast(c.get(), p.in.get(), p.output(), root, &p.options); };
}

auto allgather(Communicator& c, PendingCall& p, H x, H out, H out_splits) {
  p.borrow(x, out);
  read_out_splits(c, p, out_splits);
  return [&] { return commlib_allgather(c.get(), p.in.get(), p.output(), &p.options); };
}

auto gather(Communicator& c, PendingCall& p, H x, H root_rank, H out, H out_splits) {
  const int root = to_int(root_rank, "root");
  p.borrow(x, root == c.rank() ? out : nb::none());
  if (root == c.rank()) read_out_splits(c, p, out_splits);
  return [&, root] { return commlib_gather(c.get(), p.in.get(), p.output(), root, &p.options); };
}

auto scatter(Communicator& c, PendingCall& p, H x, H root_rank, H out) {
  const int root = to_int(root_rank, "root");
  if (!x.is_none()) {
    p.borrow(x, out);
  } else if (!out.is_none()) {
    p.out.borrow(p.value = nb::borrow(out), "out", true);
  }
  return [&, root] { return commlib_scatter(c.get(), p.in.get(), p.output(), root, &p.options); };
}

auto alltoall(Communicator& c, PendingCall& p, H x, H splits, H out, H out_splits) {
  p.borrow(x, out);
  const int64_t* rows =
      splits.is_none() ? nullptr : to_splits(c, splits, "splits", "each of splits", p.splits);
  read_out_splits(c, p, out_splits);
  return [&, rows] {
    return commlib_alltoall(c.get(), p.in.get(), p.output(), rows, nullptr, &p.options);
  };
}

auto barrier(Communicator& c, PendingCall& p) {
  return [&] { return commlib_barrier(c.get(), &p.options); };
}

auto send(Communicator& c, PendingCall& p, H x, H dst, H tag) {
  p.borrow(x, nb::none());
  return [&, dst = to_int(dst, "dst"), tag = to_int(tag, "tag")] {
    return commlib_send(c.get(), p.in.get(), dst, tag, &p.options);
  };
}

auto send_expected(Communicator& c, PendingCall& p, H x, H dst, H tag) {
  p.options.is_expected = 1;
  return send(c, p, x, dst, tag);
}

auto recv(Communicator& c, PendingCall& p, H out, H src, H tag) {
  p.out.borrow(p.value = nb::borrow(out), "out", true);
  p.options.source = &p.source;
  return
      [&, src = src.is(any_source) ? COMMLIB_ANY : to_int(src, "src"), tag = to_int(tag, "tag")] {
        return commlib_recv(c.get(), p.out.get(), src, tag, &p.options);
      };
}

template <class Launch, class... Arguments>
constexpr size_t count_arguments(Launch (*)(Communicator&, PendingCall&, Arguments...)) {
  return sizeof...(Arguments);
}

// A blocking call returns before the device has finished, so its tensors are kept until then.
nb::object call_on_device(Communicator& comm, PendingCall& pending, auto launch) {
  pending.options.request = &pending.request;
  pending.options.waits_next = true;
  check(launch());
  const auto keep_tensors = [&] {
    auto orphan = std::make_unique<Pending>();
    nb::list keepers;
    for (Tensor* tensor : {&pending.in, &pending.out, &pending.result.on_device}) {
      if (const nb::object keeper = tensor->take_keeper()) keepers.append(keeper);
    }
    orphan->keeper = std::move(keepers);
    orphan->request = std::exchange(pending.request, nullptr);
    orphan->device = pending.device;
    orphan->reported = true;
    comm.adopt(std::move(orphan));
  };
  try {
    nb::object value = comm.wait(pending, -1);
    keep_tensors();
    return value;
  } catch (const nb::python_error&) {
    keep_tensors();
    throw;
  }
}

// Whether an argument is on a device that needs an external back end.
bool is_foreign(const nb::python_error& error) {
  static Import foreign = {kTensorsModule, "ForeignDeviceError"};
  return error.matches(foreign.get());
}

// The error's text in UTF-8, or null if even that fails.
nb::object reason_for(const nb::python_error& error, bool ordinary) {
  try {
    return (ordinary ? nb::str(error.value()) : nb::repr(error.value()))
        .attr("encode")("utf-8", "replace");
  } catch (const nb::python_error&) {
    return {};
  }
}

enum class Form { kBlocking, kRequest, kAgreement };

// One form of the method that `Read` describes.
template <auto Read, bool Collective, Form Is>
struct Entry {
  static constexpr bool Blocking = Is == Form::kBlocking;
  static inline const Method* method = nullptr;

  // A call with bad arguments still counts as a collective, so that the ranks stay in step.
  static auto read(Communicator& comm, PendingCall& pending, auto... given) {
    try {
      const auto values = method->match<count_arguments(Read)>(given...);
      auto launch = std::apply([&](auto... each) { return Read(comm, pending, each...); }, values);
      if (pending.in.device().is_valid() || pending.out.device().is_valid()) pending.find_device();
      if constexpr (!Blocking) {
        pending.in.hold_storage();
        pending.out.hold_storage();
      }
      pending.options.timeout = comm.call_timeout();
      pending.options.is_private = comm.is_private();
      comm.sweep_devices();
      return launch;
    } catch (const nb::python_error& error) {
      if (!Collective || is_foreign(error)) throw;
      const bool ordinary = error.matches(PyExc_Exception);  // after Ctrl-C, do not wait
      const nb::object reason = reason_for(error, ordinary);
      comm.reject(reason.is_valid() ? PyBytes_AsString(reason.ptr()) : nullptr,
                  Blocking && ordinary);
      throw;
    }
  }

  static PyObject* call(PyObject* self, PyObject* const* arguments, Py_ssize_t positional,
                        PyObject* keywords) {
    try {
      if (!nb::inst_ready(self)) raise(PyExc_TypeError, "get a Communicator from commlib.init()");
      Communicator& comm = *nb::inst_ptr<Communicator>(self);
      if constexpr (Blocking) {
        PendingCall pending;
        const auto launch = read(comm, pending, arguments, positional, keywords);
        if (pending.is_on_device()) return call_on_device(comm, pending, launch).release().ptr();
        comm.check(comm.without_gil_if_slow(pending.options, launch));
        if (pending.value) return pending.value.release().ptr();
        return Collective ? pending.finish().release().ptr() : nb::none().release().ptr();
      } else if constexpr (!Collective) {
        PendingCall message;
        const auto launch = read(comm, message, arguments, positional, keywords);
        auto pending = std::make_unique<Pending>();
        pending->keeper = (message.in.get() ? message.in : message.out).take_keeper();
        pending->value = std::move(message.value);
        pending->device = std::move(message.device);
        message.options.request = &pending->request;
        if (message.options.source) message.options.source = &pending->source;
        check(launch());
        return make_request(self, comm, std::move(pending));
      } else {
        auto pending = std::make_unique<PendingCall>();
        pending->options.request = &pending->request;
        if constexpr (Is == Form::kAgreement) {
          pending->rows.resize(commlib_size(comm.get()));
          pending->options.agree_only = pending->rows.data();
        }
        check(read(comm, *pending, arguments, positional, keywords)());
        return make_request(self, comm, std::move(pending));
      }
    } catch (nb::python_error& error) {
      if (is_foreign(error))
        return method->forward(self, "_dispatch", arguments, positional, keywords);
      error.restore();
    } catch (const std::bad_alloc&) {
      // This and the next may have been thrown before the call was counted.
      nb::inst_ptr<Communicator>(self)->abort("out of memory");
      PyErr_NoMemory();
    } catch (const std::exception& error) {
      nb::inst_ptr<Communicator>(self)->abort(error.what());
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  }
};

// Defines `name`, its non-blocking form, and the agreement alone for an external back end.
template <auto Read, bool Collective = true>
void define(nb::handle type, const std::string& name, const std::vector<Parameter>& parameters,
            const docs::Call& doc) {
  using Blocking = Entry<Read, Collective, Form::kBlocking>;
  using NonBlocking = Entry<Read, Collective, Form::kRequest>;
  Blocking::method = new Method(type, name, parameters, doc.blocking(), Blocking::call);
  NonBlocking::method =
      new Method(type, "i" + name, parameters, doc.non_blocking(name), NonBlocking::call);
  if constexpr (Collective && count_arguments(Read) > 0) {
    using Agreement = Entry<Read, Collective, Form::kAgreement>;
    Agreement::method = new Method(
        type, "_agree_" + name, parameters,
        "Return a Request for a blank result or None, its label, and the rows from each rank.",
        Agreement::call);
  }
}

}  // namespace

nb::class_<Communicator> bind_calls(nb::module_& module) {
  bind_request(module);
  any_source = nb::enum_<Wildcard>(module, "Wildcard")
                   .value("ANY", Wildcard::kAny)
                   .export_values()
                   .attr("ANY");

  nb::class_<Communicator> type(module, "Communicator");
  type.def("_set_timeout", [](Communicator& self, double timeout) {
    check(commlib_set_timeout(self.get(), timeout));
  });
  type.def("_set_call_timeout", &Communicator::set_call_timeout, nb::arg().none());
  type.def_prop_rw("_is_private", &Communicator::is_private, &Communicator::set_private);
  const Parameter x = {"x"};
  const Parameter op = {"op", nb::borrow(op_names()[COMMLIB_SUM])};
  const Parameter tag = {"tag", nb::int_(0)};
  const Parameter root = {"root", nb::int_(0), true};
  const Parameter out = {"out", nb::none(), true};
  const Parameter out_splits = {"out_splits", nb::none(), true};
  define<allreduce>(type, "allreduce", {x, op, out}, docs::kAllreduce);
  define<reduce>(type, "reduce", {x, op, root, out}, docs::kReduce);
  define<reduce_scatter>(type, "reduce_scatter", {x, op, out}, docs::kReduceScatter);
  define<broadcast>(type, "broadcast", {x, root}, docs::kBroadcast);
  define<allgather>(type, "allgather", {x, out, out_splits}, docs::kAllgather);
  define<gather>(type, "gather", {x, root, out, out_splits}, docs::kGather);
  define<scatter>(type, "scatter", {x, root, out}, docs::kScatter);
  define<alltoall>(type, "alltoall", {x, {"splits", nb::none(), true}, out, out_splits},
                   docs::kAlltoall);
  define<barrier>(type, "barrier", {}, docs::kBarrier);
  define<send, false>(type, "send", {x, {"dst"}, tag}, docs::kSend);
  define<recv, false>(type, "recv", {{"out"}, {"src"}, tag}, docs::kRecv);
  using Expected = Entry<send_expected, false, Form::kRequest>;
  Expected::method = new Method(type, "_isend_expected", {x, {"dst"}, tag},
                                "`isend`, with commlib_options.is_expected.", Expected::call);
  bind_torch_calls(module);
  return type;
}

}  // namespace commlib::python
