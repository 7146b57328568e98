#include "tensor.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "dlpack.h"
#include "imports.h"
#include "numpy_layout.h"
#include "torch_tensor.h"

namespace commlib::python {
namespace {

static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "commlib needs a 64-bit platform");

// From a format of the struct module, without its byte order. Negative if it is not ours.
int dtype_of(const char* format, size_t size) {
  if (format[0] == 'Z' && (format[1] == 'f' || format[1] == 'd') && !format[2]) {
    return size == 8 ? COMMLIB_COMPLEX64 : COMMLIB_COMPLEX128;
  }
  if (!format[0] || format[1]) return -1;
  switch (format[0]) {
    case 'f':
      return COMMLIB_FLOAT32;
    case 'd':
      return COMMLIB_FLOAT64;
    case 'e':
      return COMMLIB_FLOAT16;
    case '?':
      return COMMLIB_BOOL;
    case 'b':
    case 'h':
    case 'i':
    case 'l':
    case 'q':
      return COMMLIB_INT8 + std::countr_zero(size);
    case 'B':
    case 'H':
    case 'I':
    case 'L':
    case 'Q':
      return COMMLIB_UINT8 + std::countr_zero(size);
    default:
      return -1;
  }
}

}  // namespace

void Tensor::borrow(nb::handle object, const char* name, bool writable) {
  release();
  static Import adopt = {kTensorsModule, "adopt"};
  bool can_write = false;
  plain_ = describe_numpy(object, tensor_, can_write) && tensor_.ndim <= COMMLIB_MAX_DIMS;
  readonly_ = plain_ && !can_write;
  if (plain_) {
    array_ = nb::borrow(object);
    // Another thread may reshape the array once the GIL is released.
    for (int d = 0; d < tensor_.ndim; ++d) {
      shape_[d] = tensor_.shape[d];
      strides_[d] = tensor_.strides[d];
    }
    tensor_.shape = shape_;
    tensor_.strides = strides_;
  } else if ((plain_ = describe_torch(object, tensor_, shape_, strides_))) {
    array_ = nb::borrow(object);
    label_ = kTorchLabel;
    if (writable) increment_version(object);
  } else {
    const nb::object view = adopt.get()(object, name, writable);
    const nb::object source = view.attr("source");
    if (PyCapsule_CheckExact(source.ptr())) {
      from_dlpack(source, name);
    } else if (!from_buffer(source)) {
      raise(PyExc_TypeError, "%s does not expose its memory", name);
    }
    if (nb::cast<bool>(view.attr("is_bfloat16"))) {
      tensor_.dtype = COMMLIB_BFLOAT16;
      learn_bfloat16();
    }
    label_ = nb::cast<uint32_t>(view.attr("label"));
    if (label_ == kTorchLabel) learn_torch();
    mutable_ = nb::cast<bool>(view.attr("is_mutable"));
    if (nb::object device = view.attr("device"); !device.is_none()) {
      tensor_.device_id = nb::cast<int32_t>(device.attr("index"));
      device_ = std::move(device);
    }
  }
  if (writable && readonly_) raise(PyExc_ValueError, "%s is read-only", name);
  present_ = true;
}

bool Tensor::make_writable() {
  if (!plain_ || readonly_) return false;
  if (label_ == kTorchLabel) increment_version(array_);
  return true;
}

void Tensor::hold_storage() {
  if (array_ && label_ == kTorchLabel) array_ = storage_of(array_);
}

nb::object Tensor::keeper() const {
  if (array_) return array_;
  if (has_buffer_) {
    nb::object view = nb::steal(PyMemoryView_FromObject(buffer_.obj));
    if (!view) throw nb::python_error();
    return view;
  }
  if (!dlpack_) return nb::none();
  using Array = nb::ndarray<nb::ro>;
  return nb::capsule(new Array(*dlpack_),
                     [](void* copy) noexcept { delete static_cast<Array*>(copy); });
}

void* stream_of(nb::handle device) {
  const nb::object stream = device.attr("stream")();
  if (stream.is_none()) return COMMLIB_NO_STREAM;
  void* handle = PyLong_AsVoidPtr(stream.ptr());
  if (!handle && PyErr_Occurred()) throw nb::python_error();
  return handle;
}

void Tensor::release() {
  if (std::exchange(has_buffer_, false)) PyBuffer_Release(&buffer_);
  dlpack_.reset();
  array_.reset();
  device_.reset();
  present_ = false;
}

bool Tensor::from_buffer(nb::handle object) {
  if (PyObject_GetBuffer(object.ptr(), &buffer_, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return false;
  }
  has_buffer_ = true;
  readonly_ = buffer_.readonly;
  const char* format = buffer_.format;
  const bool swapped = *format == (std::endian::native == std::endian::little ? '>' : '<');
  if (*format == '<' || *format == '>' || *format == '=' || *format == '@') ++format;
  tensor_ = {buffer_.buf,
             dtype_of(format, buffer_.itemsize),
             buffer_.ndim,
             reinterpret_cast<const int64_t*>(buffer_.shape),
             reinterpret_cast<const int64_t*>(buffer_.strides),
             COMMLIB_DEVICE_CPU,
             0,
             swapped ? COMMLIB_TENSOR_SWAPPED : 0};
  if (tensor_.dtype < 0) release();
  return has_buffer_;
}

void Tensor::from_dlpack(nb::handle capsule, const char* name) {
  auto& array = dlpack_.emplace();
  const bool taken = nb::try_cast(capsule, array, false);
  const int dtype = taken ? dlpack::dtype_of(array.dtype()) : -1;
  if (dtype < 0) {
    raise(PyExc_TypeError, "%s has a dtype that commlib does not support", name);
  }
  if (array.ndim() > COMMLIB_MAX_DIMS) raise(PyExc_ValueError, "%s has too many dimensions", name);
  for (size_t d = 0; d < array.ndim(); ++d) strides_[d] = array.stride(d) * array.itemsize();
  tensor_ = {const_cast<void*>(array.data()),
             dtype,
             static_cast<int32_t>(array.ndim()),
             array.shape_ptr(),
             strides_,
             array.device_type(),
             array.device_id(),
             0};
}

}  // namespace commlib::python
