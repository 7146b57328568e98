#include "messages.h"

#include "arguments.h"
#include "entry.h"

namespace commlib::python {
namespace {

constexpr const char* kMessagesModule = "commlib.communicator.messages";

nb::handle status_type;

// An object is sent as the bytes of its pickle. No tensor has this dtype, so neither is ever taken
// for the other.
int32_t pickle_dtype() {
  static int32_t dtype = -1;
  if (dtype < 0) check(commlib_opaque_dtype("pickle", 1, &dtype));
  return dtype;
}

nb::object pickle_of(H obj) {
  static Import dumps = {"pickle", "dumps"}, protocol = {"pickle", "HIGHEST_PROTOCOL"};
  static Import refusals = {kMessagesModule, "PICKLING_ERRORS"};
  try {
    return dumps.get()(obj, protocol.get());
  } catch (nb::python_error& error) {
    if (!error.matches(refusals.get())) throw;
    const nb::str reason(error.value());
    nb::raise_from(error, PyExc_TypeError, "obj cannot be pickled: %U", reason.ptr());
  }
}

auto send_input(Communicator& c, PendingCall& p, H dst, H tag) {
  return [&, dst = to_int(dst, "dst"), tag = to_pattern(tag, "tag")] {
    return commlib_send(c.get(), p.in.get(), dst, tag, &p.options);
  };
}

auto send(Communicator& c, PendingCall& p, H x, H dst, H tag) {
  p.borrow(x, nb::none());
  return send_input(c, p, dst, tag);
}

auto send_expected(Communicator& c, PendingCall& p, H x, H dst, H tag) {
  p.options.is_expected = 1;
  return send(c, p, x, dst, tag);
}

auto send_object(Communicator& c, PendingCall& p, H obj, H dst, H tag) {
  p.in.hold_bytes(pickle_of(obj), pickle_dtype());
  p.options.is_private = 1;
  return send_input(c, p, dst, tag);
}

void borrow_target(PendingCall& p, H out) {
  if (!out.is_none()) p.out.borrow(p.value = nb::borrow(out), "out", true);
  p.report_sender_in(p.options);
}

auto recv(Communicator& c, PendingCall& p, H out, H src, H tag) {
  borrow_target(p, out);
  return [&, src = to_pattern(src, "src"), tag = to_pattern(tag, "tag")] {
    return commlib_recv(c.get(), p.out.get(), src, tag, &p.options);
  };
}

auto recv_object(Communicator& c, PendingCall& p, H src, H tag) {
  p.is_object = true;
  p.options.is_private = 1;
  return recv(c, p, nb::none(), src, tag);
}

// Has the receive report its message's source and tag there too.
void read_status(PendingCall& p, H status) {
  if (status.is_none()) return;
  if (!status.type().is(status_type) || !nb::inst_ready(status)) {
    raise(PyExc_TypeError, "status must be a commlib.Status, not %R", status.ptr());
  }
  p.status = nb::inst_ptr<Status>(status);
}

auto recv_with_status(Communicator& c, PendingCall& p, H out, H src, H tag, H status) {
  read_status(p, status);
  return recv(c, p, out, src, tag);
}

auto recv_object_with_status(Communicator& c, PendingCall& p, H src, H tag, H status) {
  read_status(p, status);
  return recv_object(c, p, src, tag);
}

// Only the blocking form takes a status, since a request tells the same.
template <auto Read, auto ReadWithStatus>
void define_receive(H type, const std::string& name, std::vector<Parameter> parameters,
                    docs::Call doc) {
  using NonBlocking = Entry<Read, false, Form::kRequest>;
  using Blocking = Entry<ReadWithStatus, false, Form::kBlocking>;
  NonBlocking::method =
      new Method(type, "i" + name, parameters, doc.non_blocking(name), NonBlocking::call);
  parameters.push_back({"status", nb::none(), true});
  doc.arguments += docs::kStatusArgument;
  Blocking::method = new Method(type, name, parameters, doc.blocking(), Blocking::call);
}

template <int32_t Status::* Field>
PyObject* get_of_status(PyObject* self, void*) {
  const Status& status = *nb::inst_ptr<Status>(self);
  const bool is_known = nb::inst_ready(self) && status.source != COMMLIB_ANY;
  return is_known ? PyLong_FromLong(status.*Field) : nb::none().release().ptr();
}

void bind_status(nb::module_& module) {
  static PyGetSetDef properties[] = {
      {"src", get_of_status<&Status::source>, nullptr, "The rank that sent the message.", nullptr},
      {"tag", get_of_status<&Status::tag>, nullptr, "The message's tag.", nullptr},
      {}};
  static const PyType_Slot slots[] = {{Py_tp_getset, properties}, {}};
  status_type =
      nb::class_<Status>(module, "Status", docs::kStatus, nb::type_slots(slots), nb::is_final())
          .def(nb::init<>());
}

int to_rank_or_none(H rank, const char* name, bool may_be_any) {
  if (rank.is_none()) return COMMLIB_NO_RANK;
  const int number = may_be_any ? to_pattern(rank, name) : to_int(rank, name);
  if (number == COMMLIB_NO_RANK) raise(PyExc_ValueError, "%s is out of range: %d", name, number);
  return number;
}

nb::object sendrecv(Communicator& comm, const Method::Given& given) {
  static const auto on_device = [](const Tensor& each) { return each.device().is_valid(); };
  const auto [x, dst, out, src, tag] = given.match<5>();
  const int to = to_rank_or_none(dst, "dst", false), from = to_rank_or_none(src, "src", true);
  const int number = to_pattern(tag, "tag");
  PendingCall call;
  if (to != COMMLIB_NO_RANK) call.in.borrow(x, "x", false);
  if (from != COMMLIB_NO_RANK) borrow_target(call, out);
  if (on_device(call.in) || on_device(call.out)) return given.forward("_dispatch");
  comm.prepare(call.options);
  comm.check(comm.without_gil_if_slow(call.options, [&] {
    return commlib_sendrecv(comm.get(), call.in.get(), to, call.out.get(), from, number,
                            &call.options);
  }));
  return out.is_none() && from != COMMLIB_NO_RANK ? take_message(call.result, call)
                                                  : nb::borrow(out);
}

nb::object probe(Communicator& comm, const Method::Given& given) {
  static Import type = {kMessagesModule, "MessageInfo"}, objects = {kMessagesModule, "OBJECT"};
  const auto [src, tag, timeout] = given.match<3>();
  const int from = to_pattern(src, "src"), number = to_pattern(tag, "tag");
  const double limit = to_limit(timeout);
  commlib_options options = {};
  options.struct_size = sizeof options;
  comm.prepare(options);
  commlib_message found;
  const commlib_status status = comm.without_gil_if_slow(
      options, [&] { return commlib_probe(comm.get(), from, number, limit, &found, &options); });
  if (status == COMMLIB_PENDING) return nb::none();
  comm.check(status);
  const bool is_object = found.dtype == pickle_dtype();
  const nb::object fields =
      nb::make_tuple(found.src, found.tag, is_object ? objects.get() : numpy_dtype(found.dtype),
                     to_tuple({found.shape, size_t(is_object ? 0 : found.ndim)}));
  // A named tuple's own constructor is Python code, which would take as long as the probe.
  static const auto make = reinterpret_cast<newfunc>(PyType_GetSlot(&PyTuple_Type, Py_tp_new));
  PyObject* info = make(reinterpret_cast<PyTypeObject*>(type.get().ptr()),
                        nb::make_tuple(fields).ptr(), nullptr);
  if (!info) throw nb::python_error();
  return nb::steal(info);
}

// Defines a method that only blocks.
template <nb::object (*Run)(Communicator&, const Method::Given&)>
void define_blocking(H type, const char* name, std::vector<Parameter> parameters,
                     const std::string& doc) {
  static const Method* method = nullptr;
  const auto call = [](PyObject* self, PyObject* const* arguments, Py_ssize_t positional,
                       PyObject* keywords) {
    const Method::Given given = {*method, self, arguments, positional, keywords};
    return call_communicator(given, [&](Communicator& comm) { return Run(comm, given); });
  };
  method = new Method(type, name, std::move(parameters), doc, call);
}

}  // namespace

nb::object take_message(Result& result, const Pending& receive) {
  static Import loads = {"pickle", "loads"}, mismatch = {"commlib.errors", "MismatchError"};
  if (receive.is_object != (result.dtype() == pickle_dtype())) {
    raise(mismatch.get().ptr(),
          "rank %d sent %s with tag %d, which needs %s\n"
          "The message was dropped, and the communicator can still be used.",
          receive.source, receive.is_object ? "a tensor" : "an object", receive.tag,
          receive.is_object ? "recv" : "recv_object");
  }
  return receive.is_object ? loads.get()(result.take_bytes()) : result.take(0);
}

void bind_messages(nb::module_& module, nb::handle type) {
  const nb::handle any = bind_wildcard(module);
  bind_status(module);
  const Parameter x = {"x"}, dst = {"dst"}, out = {"out"}, src = {"src"};
  const Parameter tag = {"tag", nb::int_(0)};
  const Parameter any_src = {"src", nb::borrow(any)}, any_tag = {"tag", nb::borrow(any)};
  define<send, false>(type, "send", {x, dst, tag}, docs::kSend);
  define_receive<recv, recv_with_status>(type, "recv", {out, src, tag}, docs::kRecv);
  define<send_object, false>(type, "send_object", {{"obj"}, dst, tag}, docs::kSendObject);
  define_receive<recv_object, recv_object_with_status>(type, "recv_object", {any_src, tag},
                                                       docs::kRecvObject);
  define_blocking<sendrecv>(type, "sendrecv", {x, dst, out, src, tag}, docs::kSendrecv.blocking());
  define_blocking<probe>(type, "probe", {any_src, any_tag, {"timeout", nb::none()}},
                         docs::kProbe.blocking());
  using Expected = Entry<send_expected, false, Form::kRequest>;
  Expected::method = new Method(type, "_isend_expected", {x, dst, tag},
                                "`isend`, with commlib_options.is_expected.", Expected::call);
}

}  // namespace commlib::python
