// Python objects that are looked up once and never released. The GIL is all that guards them: a
// lock could deadlock, since an import may release the GIL.
#pragma once

#include "errors.h"

namespace commlib::python {

inline constexpr const char* kTensorsModule = "commlib.communicator.tensors";

struct Import {
  const char* module;
  const char* name;
  PyObject* object = nullptr;

  nb::handle get() {
    if (!object) object = nb::getattr(nb::module_::import_(module), name).release().ptr();
    return object;
  }
};

// Of any commlib_dtype but bfloat16.
inline nb::handle numpy_dtype(int code) {
  static Import dtype = {"numpy", "dtype"};
  static PyObject* known[COMMLIB_COMPLEX128 + 1] = {};
  if (!known[code]) known[code] = dtype.get()(commlib_dtype_name(code)).release().ptr();
  return known[code];
}

}  // namespace commlib::python
