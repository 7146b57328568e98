// The type Request. It is written against CPython's own API: nanobind keeps a table of all of its
// instances, whose entry would be larger and slower than the rest of a request.
#pragma once

#include <memory>

#include "communicator.h"

namespace commlib::python {

void bind_request(nb::module_& module);

bool is_request(nb::handle object);
// Valid while the Request lives.
commlib_request* handle_of(nb::handle request);

// Returns a new reference. `owner` is the object of `comm`. If this throws, the call goes on as if
// its request had been dropped.
PyObject* make_request(nb::handle owner, Communicator& comm, std::unique_ptr<Pending> pending);

}  // namespace commlib::python
