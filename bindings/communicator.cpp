#include "communicator.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <string>
#include <tuple>

#include "docstrings.h"
#include "imports.h"
#include "method.h"
#include "torch_calls.h"

namespace commlib::python {

using namespace nb::literals;

namespace {

// A Pending is too large for malloc's per-thread cache. The GIL guards these.
void* spare_pendings[128];
size_t spare_count = 0;

double to_limit(nb::handle timeout) {
  const double limit = timeout.is_none() ? -1 : PyFloat_AsDouble(timeout.ptr());
  if (!timeout.is_none() && !(limit >= 0)) {
    raise(PyErr_Occurred() ? PyExc_TypeError : PyExc_ValueError,
          "timeout must be None or a number of seconds that is not negative");
  }
  return limit;
}

}  // namespace

void* Pending::operator new(size_t size) {
  return spare_count ? spare_pendings[--spare_count] : ::operator new(size);
}

void Pending::operator delete(void* memory) {
  if (spare_count == std::size(spare_pendings)) return ::operator delete(memory);
  spare_pendings[spare_count++] = memory;
}

void Pending::borrow(nb::handle x, nb::handle target) {
  in.borrow(x, "x", false);
  options.label = in.label();
  if (target.is_none()) return;
  in_place = target.is(x) && in.make_writable();
  if (!in_place) out.borrow(target, "out", true);
  value = nb::borrow(target);
}

void Pending::find_device() {
  result.device = in.device().is_valid() ? in.device() : out.device();
  options.stream = stream();
}

void* Pending::stream() const {
  return is_on_device() ? stream_of(result.device) : COMMLIB_NO_STREAM;
}

nb::object Pending::finish() {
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
  sweep();
  // What is left was aborted, and the device may still be using its tensors, so they are leaked.
  for (auto& each : orphans_) each.release();
  commlib_destroy(comm_);
}

void Communicator::close() {
  const commlib_status status = without_gil([&] { return commlib_close(comm_); });
  closed_ = true;
  if (PyErr_Occurred()) throw nb::python_error();
  // Or a job whose last results were aborted would end as if all were well.
  if (!has_raised_break_) check(status);
  sweep();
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

void Communicator::await_device(nb::handle timeout) {
  const double limit = to_limit(timeout);
  check(without_gil([&] { return commlib_await_device(comm_, limit); }));
  sweep_devices();
}

void Communicator::adopt(std::unique_ptr<Pending> orphan) {
  if (orphan->reported && !orphan->is_on_device() && commlib_done(orphan->request)) return;
  orphan->result.is_wanted = false;
  holds_devices_ |= orphan->is_on_device();
  orphans_.push_back(std::move(orphan));
  if (orphans_.size() > 2 * swept_to_) sweep();
}

void Communicator::sweep() {
  // Releasing a tensor can run any Python code, even this function.
  for (auto& each : std::exchange(orphans_, {})) {
    if (!commlib_done(each->request)) {
      orphans_.push_back(std::move(each));
    } else if (!each->reported &&
               commlib_wait_on(each->request, 0, COMMLIB_NO_STREAM) == COMMLIB_MISMATCH) {
      // Any other failure breaks the communicator, and so is not missed.
      const std::string text = commlib_last_error()->message;
      queue_log_record(nullptr, COMMLIB_LOG_WARNING, rank_,
                       ("a request that nobody waited for failed: " + text).c_str());
    }
  }
  swept_to_ = orphans_.size();
  holds_devices_ = std::ranges::any_of(orphans_, [](auto& each) { return each->is_on_device(); });
}

namespace {

class Request {
 public:
  Request(nb::handle comm, std::unique_ptr<Pending> pending)
      : comm_(*nb::inst_ptr<Communicator>(comm)),
        owner_(nb::borrow(comm)),
        pending_(std::move(pending)) {}
  Request(Request&&) = default;
  ~Request() {
    if (pending_) comm_.adopt(std::move(pending_));
  }

  bool done() const { return commlib_done(pending_->request); }

  nb::object src() const {
    const bool is_known = pending_->options.source && (pending_->reported || done());
    if (!is_known || pending_->source == COMMLIB_ANY) return nb::none();
    return nb::int_(pending_->source);
  }

  nb::object wait(nb::handle timeout) { return comm_.wait(*pending_, to_limit(timeout)); }

  void await_device(nb::handle timeout) {
    double limit = to_limit(timeout);
    const auto start = std::chrono::steady_clock::now();
    comm_.wait(*pending_, limit);  // which takes the result on the caller's stream
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
    if (limit > 0) limit = std::max(0.0, limit - waited.count());
    comm_.check(comm_.without_gil(
        [&] { return commlib_wait_on(pending_->request, limit, COMMLIB_NO_STREAM); }));
  }

 private:
  Communicator& comm_;
  nb::object owner_;
  std::unique_ptr<Pending> pending_;
};

int64_t to_integer(nb::handle value, const char* name, int64_t limit = INT_MAX) {
  if (!PyIndex_Check(value.ptr())) {
    raise(PyExc_TypeError, "%s must be an integer, not %R", name, value.ptr());
  }
  const Py_ssize_t number = PyNumber_AsSsize_t(value.ptr(), nullptr);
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

// Returns null for None.
const int64_t* to_splits(Communicator& comm, nb::handle given, const char* name, const char* each,
                         std::vector<int64_t>& rows) {
  if (given.is_none()) return nullptr;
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

void read_out_splits(Communicator& comm, Pending& pending, nb::handle given) {
  pending.options.out_splits =
      to_splits(comm, given, "out_splits", "each of out_splits", pending.out_splits);
}

// Each of these reads a call's arguments into `p`, and returns what makes the call.
using H = nb::handle;

auto allreduce(Communicator& c, Pending& p, H x, H op, H out) {
  p.borrow(x, out);
  return [&, op = to_op(op)] {
    return commlib_allreduce(c.get(), p.in.get(), p.output(), op, &p.options);
  };
}

auto reduce(Communicator& c, Pending& p, H x, H op, H root_rank, H out) {
  const int root = to_int(root_rank, "root");
  p.borrow(x, root == c.rank() ? out : nb::none());
  return [&, root, op = to_op(op)] {
    return commlib_reduce(c.get(), p.in.get(), p.output(), op, root, &p.options);
  };
}

auto reduce_scatter(Communicator& c, Pending& p, H x, H op, H out) {
  p.borrow(x, out);
  return [&, op = to_op(op)] {
    return commlib_reduce_scatter(c.get(), p.in.get(), p.output(), op, &p.options);
  };
}

auto broadcast(Communicator& c, Pending& p, H x, H root_rank) {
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

auto allgather(Communicator& c, Pending& p, H x, H out, H out_splits) {
  p.borrow(x, out);
  read_out_splits(c, p, out_splits);
  return [&] { return commlib_allgather(c.get(), p.in.get(), p.output(), &p.options); };
}

auto gather(Communicator& c, Pending& p, H x, H root_rank, H out, H out_splits) {
  const int root = to_int(root_rank, "root");
  p.borrow(x, root == c.rank() ? out : nb::none());
  if (root == c.rank()) read_out_splits(c, p, out_splits);
  return [&, root] { return commlib_gather(c.get(), p.in.get(), p.output(), root, &p.options); };
}

auto scatter(Communicator& c, Pending& p, H x, H root_rank, H out) {
  const int root = to_int(root_rank, "root");
  if (!x.is_none()) {
    p.borrow(x, out);
  } else if (!out.is_none()) {
    p.out.borrow(p.value = nb::borrow(out), "out", true);
  }
  return [&, root] { return commlib_scatter(c.get(), p.in.get(), p.output(), root, &p.options); };
}

auto alltoall(Communicator& c, Pending& p, H x, H splits, H out, H out_splits) {
  p.borrow(x, out);
  const int64_t* rows = to_splits(c, splits, "splits", "each of splits", p.splits);
  read_out_splits(c, p, out_splits);
  return [&, rows] {
    return commlib_alltoall(c.get(), p.in.get(), p.output(), rows, nullptr, &p.options);
  };
}

auto barrier(Communicator& c, Pending& p) {
  return [&] { return commlib_barrier(c.get(), &p.options); };
}

auto send(Communicator& c, Pending& p, H x, H dst, H tag) {
  p.borrow(x, nb::none());
  return [&, dst = to_int(dst, "dst"), tag = to_int(tag, "tag")] {
    return commlib_send(c.get(), p.in.get(), dst, tag, &p.options);
  };
}

auto send_expected(Communicator& c, Pending& p, H x, H dst, H tag) {
  p.options.is_expected = 1;
  return send(c, p, x, dst, tag);
}

auto recv(Communicator& c, Pending& p, H out, H src, H tag) {
  p.out.borrow(p.value = nb::borrow(out), "out", true);
  p.options.source = &p.source;
  return
      [&, src = src.is(any_source) ? COMMLIB_ANY : to_int(src, "src"), tag = to_int(tag, "tag")] {
        return commlib_recv(c.get(), p.out.get(), src, tag, &p.options);
      };
}

template <class Launch, class... Arguments>
constexpr size_t count_arguments(Launch (*)(Communicator&, Pending&, Arguments...)) {
  return sizeof...(Arguments);
}

// A blocking call returns before the device has finished, so its tensors are kept until then.
nb::object call_on_device(Communicator& comm, Pending& pending, auto launch) {
  pending.options.request = &pending.request;
  pending.options.waits_next = true;
  check(launch());
  const auto keep_tensors = [&] {
    auto orphan = std::make_unique<Pending>();
    orphan->in.share(pending.in);
    orphan->out.share(pending.out.get() ? pending.out : pending.result.on_device);
    orphan->request = std::exchange(pending.request, nullptr);
    orphan->result.device = pending.result.device;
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
  static auto read(Communicator& comm, Pending& pending, auto... given) {
    try {
      std::array<nb::handle, count_arguments(Read)> values;
      method->match(given..., values);
      auto launch = std::apply([&](auto... each) { return Read(comm, pending, each...); }, values);
      if (pending.in.device().is_valid() || pending.out.device().is_valid()) pending.find_device();
      if constexpr (!Blocking) {
        pending.in.hold_storage();
        pending.out.hold_storage();
      }
      pending.options.timeout = comm.call_timeout();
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
        Pending pending;
        const auto launch = read(comm, pending, arguments, positional, keywords);
        if (pending.is_on_device()) return call_on_device(comm, pending, launch).release().ptr();
        comm.check(comm.without_gil_if_slow(pending.options, launch));
        return pending.finish().release().ptr();
      } else {
        auto pending = std::make_unique<Pending>();
        pending->options.request = &pending->request;
        if constexpr (Is == Form::kAgreement) {
          pending->rows.resize(commlib_size(comm.get()));
          pending->options.agree_only = pending->rows.data();
        }
        check(read(comm, *pending, arguments, positional, keywords)());
        return nb::cast(Request(self, std::move(pending))).release().ptr();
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
  nb::class_<Request>(module, "Request", docs::kRequest)
      .def("wait", &Request::wait, "timeout"_a = nb::none(), docs::kWait)
      .def("_await_device", &Request::await_device, "timeout"_a = nb::none())
      .def("done", &Request::done, docs::kDone)
      .def_prop_ro("src", &Request::src, docs::kSrc)
      .def_static(
          "__class_getitem__", [](nb::handle) { return nb::type<Request>(); }, nb::arg().none());

  any_source = nb::enum_<Wildcard>(module, "Wildcard")
                   .value("ANY", Wildcard::kAny)
                   .export_values()
                   .attr("ANY");

  nb::class_<Communicator> type(module, "Communicator");
  type.def("_set_timeout", [](Communicator& self, double timeout) {
    check(commlib_set_timeout(self.get(), timeout));
  });
  type.def("_set_call_timeout", &Communicator::set_call_timeout, nb::arg().none());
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
