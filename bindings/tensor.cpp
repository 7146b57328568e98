#include "tensor.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <utility>

#include "dlpack.h"
#include "imports.h"
#include "numpy_layout.h"
#include "promotion.h"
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

// Its lowest address, and the one past its highest. It must have strides.
std::pair<intptr_t, intptr_t> span_of(const commlib_tensor& tensor) {
  intptr_t low = reinterpret_cast<intptr_t>(tensor.data);
  intptr_t high = low + static_cast<intptr_t>(commlib_dtype_size(tensor.dtype));
  for (int d = 0; d < tensor.ndim; ++d) {
    if (!tensor.shape[d]) return {};
    (tensor.strides[d] < 0 ? low : high) += (tensor.shape[d] - 1) * tensor.strides[d];
  }
  return {low, high};
}

struct Buffer : Py_buffer {
  ~Buffer() { PyBuffer_Release(this); }
};

template <class T>
nb::object capsule_of(std::unique_ptr<T> owned) {
  nb::capsule capsule(owned.get(), [](void* each) noexcept { delete static_cast<T*>(each); });
  owned.release();
  return capsule;
}

}  // namespace

void Tensor::borrow(nb::handle object, const char* name, bool writable) {
  if (present_) release();
  bool can_write = false;
  if (describe_numpy(object, tensor_, can_write) && tensor_.ndim <= COMMLIB_MAX_DIMS) {
    plain_ = true;
    readonly_ = !can_write;
    keeper_ = nb::borrow(object);
    // Another thread may reshape the array once the GIL is released.
    if (tensor_.ndim == 1) {
      shape_[0] = tensor_.shape[0];
      strides_[0] = tensor_.strides[0];
    } else {
      std::copy_n(tensor_.shape, tensor_.ndim, shape_);
      std::copy_n(tensor_.strides, tensor_.ndim, strides_);
    }
    tensor_.shape = shape_;
    tensor_.strides = strides_;
  } else {
    borrow_other(object, name, writable);
  }
  if (writable && readonly_) raise(PyExc_ValueError, "%s is read-only", name);
  present_ = true;
}

[[gnu::noinline]] void Tensor::borrow_other(nb::handle object, const char* name, bool writable) {
  static Import adopt = {kTensorsModule, "adopt"};
  readonly_ = false;
  if ((plain_ = describe_torch(object, tensor_, shape_, strides_))) {
    keeper_ = nb::borrow(object);
    label_ = kTorchLabel;
    if (writable) increment_version(object);
  } else {
    const nb::object view = adopt.get()(object, name, writable);
    const nb::object source = view.attr("source");
    const int dtype = nb::cast<int>(view.attr("dtype"));
    if (PyCapsule_CheckExact(source.ptr())) {
      from_dlpack(source, name);
    } else if (!from_buffer(source, dtype)) {
      raise(PyExc_TypeError, "%s does not expose its memory", name);
    }
    if (Py_TYPE(source.ptr()) == numpy_array_type()) register_array(fields_of(source));
    if (dtype == COMMLIB_BFLOAT16) learn_bfloat16();
    label_ = nb::cast<uint32_t>(view.attr("label"));
    if (label_ == kTorchLabel) learn_torch();
    mutable_ = nb::cast<bool>(view.attr("is_mutable"));
    if (nb::object device = view.attr("device"); !device.is_none()) {
      tensor_.device_id = nb::cast<int32_t>(device.attr("index"));
      device_ = std::move(device);
    }
  }
}

void Tensor::hold_bytes(nb::object bytes, int dtype) {
  shape_[0] = PyBytes_Size(bytes.ptr());
  tensor_ = {PyBytes_AsString(bytes.ptr()), dtype, 1, shape_, nullptr, COMMLIB_DEVICE_CPU, 0, 0};
  keeper_ = std::move(bytes);
  present_ = readonly_ = true;
}

bool Tensor::make_writable() {
  if (!plain_ || readonly_) return false;
  if (label_ == kTorchLabel) increment_version(keeper_);
  return true;
}

void Tensor::hold_storage() {
  if (present_ && plain_ && label_ == kTorchLabel) keeper_ = storage_of(keeper_);
}

void* stream_of(nb::handle device) {
  const nb::object stream = device.attr("stream")();
  if (stream.is_none()) return COMMLIB_NO_STREAM;
  void* handle = PyLong_AsVoidPtr(stream.ptr());
  if (!handle && PyErr_Occurred()) throw nb::python_error();
  return handle;
}

bool Tensor::may_overlap(const Tensor& other) const {
  const auto [low, high] = span_of(tensor_);
  const auto [other_low, other_high] = span_of(other.tensor_);
  return low < other_high && other_low < high;
}

void Tensor::release() {
  keeper_.reset();
  device_.reset();
  present_ = false;
}

bool Tensor::from_buffer(nb::handle object, int dtype) {
  auto buffer = std::make_unique<Buffer>();
  if (PyObject_GetBuffer(object.ptr(), buffer.get(), PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return false;
  }
  readonly_ = buffer->readonly;
  const char* format = buffer->format;
  const bool swapped = *format == (std::endian::native == std::endian::little ? '>' : '<');
  if (*format == '<' || *format == '>' || *format == '=' || *format == '@') ++format;
  tensor_ = {buffer->buf,
             dtype < 0 ? dtype_of(format, buffer->itemsize) : dtype,
             buffer->ndim,
             reinterpret_cast<const int64_t*>(buffer->shape),
             reinterpret_cast<const int64_t*>(buffer->strides),
             COMMLIB_DEVICE_CPU,
             0,
             swapped ? COMMLIB_TENSOR_SWAPPED : 0};
  if (tensor_.dtype < 0) return false;
  keeper_ = capsule_of(std::move(buffer));
  return true;
}

void Tensor::from_dlpack(nb::handle capsule, const char* name) {
  auto owned = std::make_unique<nb::ndarray<nb::ro>>();
  auto& array = *owned;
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
  keeper_ = capsule_of(std::move(owned));
}

}  // namespace commlib::python
