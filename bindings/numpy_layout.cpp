#include "numpy_layout.h"

#include <algorithm>
#include <array>

#include "imports.h"
#include "promotion.h"

namespace commlib::python {
namespace {

constexpr int kWritable = 0x400;

// Never released. A built-in dtype is a singleton, so its address tells it.
PyTypeObject* array_type = nullptr;
std::array<PyObject*, COMMLIB_COMPLEX128 + 1> dtypes = {};

constexpr size_t kLargestItem = 16;

size_t count_of(const ArrayFields& array) {
  size_t count = 1;
  for (int d = 0; d < array.ndim; ++d) count *= array.shape[d];
  return count;
}

int dtype_of(const ArrayFields& array) {
  static int last = 0;  // most programs use one dtype, and the GIL guards this
  if (dtypes[last] == array.dtype) return last;
  const auto dtype = std::ranges::find(dtypes, array.dtype);
  return dtype == dtypes.end() ? -1 : last = static_cast<int>(dtype - dtypes.begin());
}

}  // namespace

PyTypeObject* numpy_array_type() { return array_type; }

size_t bytes_of(const ArrayFields& array) {
  const int dtype = dtype_of(array);
  if (dtype >= 0) return count_of(array) * commlib_dtype_size(dtype);
  return count_of(array) * nb::cast<size_t>(nb::handle(array.dtype).attr("itemsize"));
}

void learn_numpy_layout() {
  if (array_type) return;
  const nb::module_ numpy = nb::module_::import_("numpy");
  const nb::object base = numpy.attr("zeros")(nb::make_tuple(2, 3), "float32");
  const nb::object sample = base.attr("T");
  if (nb::cast<size_t>(sample.type().attr("__basicsize__")) <
      offsetof(ArrayFields, weak_references))
    return;
  sample.attr("setflags")(false);
  const ArrayFields& fields = fields_of(sample);
  const nb::object dtype = sample.attr("dtype");
  const auto address = nb::cast<uintptr_t>(sample.attr("__array_interface__")["data"][0]);
  // The pointers are followed last, once their neighbours have been found in place.
  if (reinterpret_cast<uintptr_t>(fields.data) != address || fields.ndim != 2 ||
      fields.base != base.ptr() || fields.dtype != dtype.ptr() || fields.flags & kWritable ||
      !(fields_of(base).flags & kWritable) || fields.shape[0] != 3 || fields.strides[1] != 12) {
    return;
  }
  for (int code = 0; code < std::ssize(dtypes); ++code) {
    if (code == COMMLIB_BFLOAT16) continue;
    dtypes[code] = numpy_dtype(code).ptr();
  }
  array_type = Py_TYPE(sample.ptr());
}

void learn_bfloat16() { dtypes[COMMLIB_BFLOAT16] = numpy_dtype(COMMLIB_BFLOAT16).ptr(); }

bool describe_numpy(nb::handle object, commlib_tensor& tensor, bool& writable) {
  if (Py_TYPE(object.ptr()) != array_type) return false;
  const ArrayFields& fields = fields_of(object);
  const int dtype = dtype_of(fields);
  if (dtype < 0) return false;
  if (count_of(fields) * kLargestItem >= least_registered_bytes) register_array(fields);
  tensor = {fields.data, dtype, fields.ndim, fields.shape, fields.strides, COMMLIB_DEVICE_CPU,
            0,           0};
  writable = fields.flags & kWritable;
  return true;
}

}  // namespace commlib::python
