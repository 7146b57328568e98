#include "request.h"

#include <algorithm>
#include <chrono>

#include "arguments.h"
#include "docstrings.h"
#include "imports.h"
#include "method.h"

namespace commlib::python {
namespace {

// It owns `owner` and `pending`.
struct Request {
  PyObject head;
  PyObject* owner;
  Communicator* comm;
  Pending* pending;

  static Request& of(PyObject* self) { return *reinterpret_cast<Request*>(self); }

  nb::object wait(double limit) { return comm->wait(*pending, limit); }

  nb::object await_device(double limit) {
    const auto start = std::chrono::steady_clock::now();
    comm->wait(*pending, limit);  // which takes the result on the caller's stream
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
    if (limit > 0) limit = std::max(0.0, limit - waited.count());
    comm->check(comm->without_gil(
        [&] { return commlib_wait_on(pending->request, limit, COMMLIB_NO_STREAM); }));
    return nb::none();
  }
};

PyTypeObject* request_type = nullptr;  // never released

void destroy_request(PyObject* self) {
  const Request request = Request::of(self);
  PyObject_Free(self);
  request.comm->adopt(std::unique_ptr<Pending>(request.pending));
  Py_DECREF(request.owner);
  Py_DECREF(reinterpret_cast<PyObject*>(request_type));
}

PyObject* is_done(PyObject* self, PyObject*) {
  return PyBool_FromLong(commlib_done(Request::of(self).pending->request));
}

template <int32_t Pending::* Field>
PyObject* get_of_message(PyObject* self, void*) {
  const Pending& pending = *Request::of(self).pending;
  const bool is_known = pending.reported || commlib_done(pending.request);
  if (!is_known || pending.source == COMMLIB_ANY) return nb::none().release().ptr();
  return PyLong_FromLong(pending.*Field);
}

// Returns a new reference to what `body` returns, or null with the exception that it throws.
PyObject* to_python(auto body) {
  try {
    return body().release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyObject* cancel(PyObject* self, PyObject*) {
  return to_python([&] {
    const Request& request = Request::of(self);
    int cancelled = 0;
    request.comm->check(request.comm->without_gil(
        [&] { return commlib_cancel(request.pending->request, &cancelled); }));
    return nb::bool_(cancelled);
  });
}

PyObject* get_awaitable(PyObject* self) {
  static Import outcome = {"commlib.communicator.awaiting", "outcome"};
  return to_python([&] { return nb::object(outcome.get()(nb::handle(self)).attr("__await__")()); });
}

// None, having done nothing, unless the list has only None and requests of one communicator.
nb::object wait_any(const nb::list& requests, nb::handle timeout) {
  const double limit = to_limit(timeout);
  std::vector<commlib_request*> handles;
  handles.reserve(requests.size());
  Communicator* comm = nullptr;
  bool has_done = false;
  for (const nb::handle each : requests) {
    const Request* request = is_request(each) ? &Request::of(each.ptr()) : nullptr;
    if (request ? comm && comm != request->comm : !each.is_none()) return nb::none();
    handles.push_back(request ? request->pending->request : nullptr);
    if (!request) continue;
    comm = request->comm;
    has_done = has_done || commlib_done(handles.back());
  }
  if (!comm) return nb::none();
  size_t index = 0;
  const auto wait = [&] { return commlib_wait_any(handles.data(), handles.size(), limit, &index); };
  comm->check(has_done ? wait() : comm->without_gil(wait));
  return nb::int_(index);
}

// Defines a method whose one argument is a timeout.
template <nb::object (Request::*Wait)(double)>
void define_wait(nb::handle type, const char* name, const char* doc) {
  static const Method* method = nullptr;
  const auto call = [](PyObject* self, PyObject* const* arguments, Py_ssize_t positional,
                       PyObject* keywords) -> PyObject* {
    return to_python([&] {
      const nb::handle timeout = method->match<1>(arguments, positional, keywords)[0];
      return (Request::of(self).*Wait)(to_limit(timeout));
    });
  };
  method = new Method(type, name, {{"timeout", nb::none()}}, doc, call);
}

}  // namespace

void bind_request(nb::module_& module) {
  static const std::string done_doc = std::string("done($self)\n--\n\n") + docs::kDone;
  static const std::string cancel_doc = std::string("cancel($self)\n--\n\n") + docs::kCancel;
  static PyMethodDef methods[] = {
      {"cancel", cancel, METH_NOARGS, cancel_doc.c_str()},
      {"done", is_done, METH_NOARGS, done_doc.c_str()},
      {"__class_getitem__", [](PyObject* type, PyObject*) { return Py_NewRef(type); },
       METH_O | METH_CLASS, nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"src", get_of_message<&Pending::source>, nullptr, docs::kSrc, nullptr},
      {"tag", get_of_message<&Pending::tag>, nullptr, docs::kTag, nullptr},
      {}};
  PyType_Slot slots[] = {{Py_tp_doc, const_cast<char*>(docs::kRequest)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(destroy_request)},
                         {Py_am_await, reinterpret_cast<void*>(get_awaitable)},
                         {Py_tp_methods, methods},
                         {Py_tp_getset, properties},
                         {}};
  PyType_Spec spec = {"commlib._core.Request", sizeof(Request), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  const nb::handle type = PyType_FromSpec(&spec);
  if (!type) throw nb::python_error();
  request_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  define_wait<&Request::wait>(type, "wait", docs::kWait);
  define_wait<&Request::await_device>(type, "_await_device",
                                      "As `wait`, but also wait until the GPU has finished.");
  module.attr("Request") = type;
  module.def("wait_any", wait_any, nb::arg(), nb::arg().none());
}

bool is_request(nb::handle object) { return Py_TYPE(object.ptr()) == request_type; }

commlib_request* handle_of(nb::handle request) {
  if (!is_request(request)) raise(PyExc_TypeError, "%R is not a Request", request.ptr());
  return Request::of(request.ptr()).pending->request;
}

PyObject* make_request(nb::handle owner, Communicator& comm, std::unique_ptr<Pending> pending) {
  Request* request = PyObject_New(Request, request_type);
  if (!request) {
    nb::python_error error;
    comm.adopt(std::move(pending));
    throw error;
  }
  request->owner = owner.inc_ref().ptr();
  request->comm = &comm;
  request->pending = pending.release();
  return &request->head;
}

}  // namespace commlib::python
