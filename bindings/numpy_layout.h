// A short cut past the buffer protocol, in which NumPy writes a format string for every call.
#pragma once

#include "errors.h"

namespace commlib::python {

// The leading fields of a numpy.ndarray.
struct ArrayFields {
  PyObject head;
  void* data;
  int ndim;
  const int64_t* shape;
  const int64_t* strides;
  PyObject* base;
  PyObject* dtype;
  int flags;
  PyObject* weak_references;
  void* buffer_info;
  PyObject* handler;
};

inline const ArrayFields& fields_of(nb::handle array) {
  return *reinterpret_cast<const ArrayFields*>(array.ptr());
}

// Null unless the fields are where we expect them.
PyTypeObject* numpy_array_type();
size_t bytes_of(const ArrayFields& array);

// Describes `object` if it is exactly a numpy.ndarray of a built-in dtype in this machine's byte
// order. The description is valid until the GIL is released or Python code runs.
//
// It reads the leading fields of the array object, which NumPy 1 and 2 share. We do not compile
// against NumPy: the fields are checked on sample arrays, and if they have moved this always fails.
bool describe_numpy(nb::handle object, commlib_tensor& tensor, bool& writable);

// Makes that check. It imports NumPy.
void learn_numpy_layout();

// Lets describe_numpy know bfloat16 too. It imports ml_dtypes, so it waits for a first such array.
void learn_bfloat16();

}  // namespace commlib::python
