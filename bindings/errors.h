#pragma once

#include <commlib/commlib.h>
#include <nanobind/nanobind.h>

#include <string_view>

namespace commlib::python {

namespace nb = nanobind;
using H = nb::handle;

// From UTF-8, with replacement characters. Null, with an exception, if there is no memory.
nb::object decode(std::string_view text);

// Raises the C API's last error, unless a callback has left a Python exception of its own.
[[noreturn]] void raise_last_error();

inline void check(commlib_status status) {
  if (status != COMMLIB_OK) raise_last_error();
}

template <class... Arguments>
[[noreturn]] void raise(PyObject* type, const char* format, Arguments... arguments) {
  PyErr_Format(type, format, arguments...);
  throw nb::python_error();
}

}  // namespace commlib::python
