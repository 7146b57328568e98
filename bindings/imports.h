// Python objects that are looked up once and never released. The GIL is all that guards them: a
// lock could deadlock, since an import may release the GIL.
#pragma once

#include <vector>

#include "errors.h"

namespace commlib::python {

inline constexpr const char* kTensorsModule = "commlib.communicator.tensors";
inline constexpr const char* kDtypesModule = "commlib.communicator.dtypes";

struct Import {
  const char* module;
  const char* name;
  PyObject* object = nullptr;

  nb::handle get() {
    if (!object) object = nb::getattr(nb::module_::import_(module), name).release().ptr();
    return object;
  }
};

// Of any of the core's dtypes. bfloat16 needs ml_dtypes.
inline nb::handle numpy_dtype(int code) {
  static Import from_name = {kDtypesModule, "from_name"};
  static auto& known = *new std::vector<PyObject*>;
  if (code >= std::ssize(known)) known.resize(code + 1);
  if (!known[code]) {
    nb::object dtype = from_name.get()(decode(commlib_dtype_name(code)), commlib_dtype_size(code));
    known[code] = dtype.release().ptr();
  }
  return known[code];
}

}  // namespace commlib::python
