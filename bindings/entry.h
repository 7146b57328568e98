// Makes the methods of Communicator from a function for each call. That function reads the call's
// arguments into a PendingCall, and returns what makes the call.
#pragma once

#include <string>
#include <tuple>

#include "communicator.h"
#include "docstrings.h"
#include "imports.h"
#include "messages.h"
#include "method.h"
#include "request.h"

namespace commlib::python {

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
inline bool is_foreign(const nb::python_error& error) {
  static Import foreign = {kTensorsModule, "ForeignDeviceError"};
  return error.matches(foreign.get());
}

// The error's text in UTF-8, or null if even that fails.
inline nb::object reason_for(const nb::python_error& error, bool ordinary) {
  try {
    return (ordinary ? nb::str(error.value()) : nb::repr(error.value()))
        .attr("encode")("utf-8", "replace");
  } catch (const nb::python_error&) {
    return {};
  }
}

// Runs a method of Communicator, and returns a new reference, or null with an exception.
PyObject* call_communicator(const Method::Given& given, auto body) {
  PyObject* const self = given.self;
  try {
    try {
      if (!nb::inst_ready(self)) raise(PyExc_TypeError, "get a Communicator from commlib.init()");
      return body(*nb::inst_ptr<Communicator>(self)).release().ptr();
    } catch (const nb::python_error& error) {
      if (!is_foreign(error)) throw;
    }
    return given.forward("_dispatch").release().ptr();
  } catch (nb::python_error& error) {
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

enum class Form { kBlocking, kRequest, kAgreement };

// One form of the method that `Read` describes.
template <auto Read, bool Collective, Form Is>
struct Entry {
  static constexpr bool Blocking = Is == Form::kBlocking;
  static inline const Method* method = nullptr;

  // A call with bad arguments still counts as a collective, so that the ranks stay in step.
  static auto read(Communicator& comm, PendingCall& pending, const Method::Given& given) {
    try {
      const auto values = given.match<count_arguments(Read)>();
      auto launch = std::apply([&](auto... each) { return Read(comm, pending, each...); }, values);
      if (pending.in.device().is_valid() || pending.out.device().is_valid()) pending.find_device();
      if constexpr (!Blocking) {
        pending.in.hold_storage();
        pending.out.hold_storage();
      }
      comm.prepare(pending.options);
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
    const Method::Given given = {*method, self, arguments, positional, keywords};
    return call_communicator(given, [&](Communicator& comm) -> nb::object {
      if constexpr (Blocking) {
        PendingCall pending;
        const auto launch = read(comm, pending, given);
        if (pending.is_on_device()) return call_on_device(comm, pending, launch);
        comm.check(comm.without_gil_if_slow(pending.options, launch));
        if (pending.value) return std::move(pending.value);
        if constexpr (Collective) return pending.finish();
        if (!pending.options.source) return nb::none();
        return take_message(pending.result, pending);
      } else if constexpr (!Collective) {
        PendingCall message;
        const auto launch = read(comm, message, given);
        std::unique_ptr<Pending> pending;
        if (message.in.get() || message.out.get()) {
          pending = std::make_unique<Pending>();
        } else {
          auto unsized = std::make_unique<PendingMessage>();
          message.options.allocate_context = &unsized->result;
          pending = std::move(unsized);
        }
        pending->is_object = message.is_object;
        pending->keeper = (message.in.get() ? message.in : message.out).take_keeper();
        pending->value = std::move(message.value);
        pending->device = std::move(message.device);
        message.options.request = &pending->request;
        if (message.options.source) pending->report_sender_in(message.options);
        check(launch());
        return nb::steal(make_request(self, comm, std::move(pending)));
      } else {
        auto pending = std::make_unique<PendingCall>();
        pending->options.request = &pending->request;
        if constexpr (Is == Form::kAgreement) {
          pending->rows.resize(commlib_size(comm.get()));
          pending->options.agree_only = pending->rows.data();
        }
        check(read(comm, *pending, given)());
        return nb::steal(make_request(self, comm, std::move(pending)));
      }
    });
  }
};

// Defines `name` and its non-blocking form. If an external back end can run the collective, it also
// defines the agreement alone.
template <auto Read, bool Collective = true, bool IsForBackends = Collective>
void define(nb::handle type, const std::string& name, const std::vector<Parameter>& parameters,
            const docs::Call& doc) {
  using Blocking = Entry<Read, Collective, Form::kBlocking>;
  using NonBlocking = Entry<Read, Collective, Form::kRequest>;
  Blocking::method = new Method(type, name, parameters, doc.blocking(), Blocking::call);
  NonBlocking::method =
      new Method(type, "i" + name, parameters, doc.non_blocking(name), NonBlocking::call);
  if constexpr (IsForBackends) {
    using Agreement = Entry<Read, Collective, Form::kAgreement>;
    Agreement::method = new Method(
        type, "_agree_" + name, parameters,
        "Return a Request for a blank result or None, its label, and the rows from each rank.",
        Agreement::call);
  }
}

}  // namespace commlib::python
