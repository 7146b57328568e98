#include "result.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "imports.h"
#include "torch_tensor.h"

namespace commlib::python {
namespace {

void* aligned(void* data, uintptr_t alignment) {
  return static_cast<char*>(data) + (-reinterpret_cast<uintptr_t>(data) & (alignment - 1));
}

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Memory& memory = *nb::inst_ptr<Memory>(self);
  return PyBuffer_FillInfo(view, self, memory.data, static_cast<Py_ssize_t>(memory.size), 0, flags);
}

}  // namespace

nb::object to_tuple(std::span<const int64_t> shape) {
  auto extents = nb::steal(PyTuple_New(std::ssize(shape)));
  if (!extents.is_valid()) throw nb::python_error();
  for (Py_ssize_t d = 0; d < std::ssize(shape); ++d) {
    PyTuple_SetItem(extents.ptr(), d, nb::int_(shape[d]).release().ptr());
  }
  return extents;
}

void bind_memory(nb::module_& module) {
  static const PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {}};
  nb::class_<Memory>(module, "_Memory", nb::type_slots(slots));
}

nb::object wrap(nb::handle memory, int dtype, std::span<const int64_t> shape, uint32_t label) {
  static Import ndarray = {"numpy", "ndarray"}, restore = {kTensorsModule, "restore"};
  const bool is_bfloat16 = dtype == COMMLIB_BFLOAT16;
  nb::object array =
      ndarray.get()(to_tuple(shape), numpy_dtype(is_bfloat16 ? COMMLIB_UINT16 : dtype), memory);
  return label == 0 && !is_bfloat16 ? array : restore.get()(array, is_bfloat16, label);
}

void* Result::allocate_on_device(const commlib_tensor& result, uint32_t label) {
  static Import allocate = {kTensorsModule, "allocate"};
  if (!is_wanted) return nullptr;
  const nb::gil_scoped_acquire gil;
  try {
    nb::object tensor = allocate.get()(
        device.is_valid() ? device : nb::none(), label, result.device_id,
        to_tuple({result.shape, size_t(result.ndim)}), commlib_dtype_name(result.dtype));
    on_device.borrow(tensor, "the result", false);
    const commlib_tensor& made = *on_device.get();
    if (!on_device.device().is_valid() || made.device_id != result.device_id ||
        made.dtype != result.dtype) {
      raise(PyExc_TypeError, "the framework cannot make a %s result on cuda:%d",
            commlib_dtype_name(result.dtype), result.device_id);
    }
    owner_ = std::move(tensor);
    return made.data ? made.data : this;  // an empty tensor may have no address
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  }
}

void* Result::allocate(void* self, const commlib_tensor* result, size_t bytes, uint32_t label) {
  auto& that = *static_cast<Result*>(self);
  if (result->device_type != COMMLIB_DEVICE_CPU) return that.allocate_on_device(*result, label);
  that.dtype_ = result->dtype;
  that.label_ = label;
  that.ndim_ = result->ndim;
  std::copy_n(result->shape, result->ndim, that.shape_);
  // TensorFlow and JAX adopt only memory that is aligned to 64 bytes.
  void* allocation = std::malloc(bytes + 64);
  if (!allocation) return nullptr;
  // As NumPy does: faulting in small pages would take longer than the collective.
  if (bytes >= 4 << 20) madvise(aligned(allocation, 4096), bytes - 4096, MADV_HUGEPAGE);
  return that.memory_.emplace(aligned(allocation, 64), bytes, allocation, std::free).data;
}

nb::object Result::take(std::optional<uint32_t> label) {
  if (!memory_) return owner_.is_valid() ? owner_ : nb::none();
  if (!owner_.is_valid() && label.value_or(label_) == kTorchLabel) {
    Memory memory = std::move(*memory_);
    memory_.reset();
    owner_ = make_torch(memory.data, dtype_, {shape_, ndim_}, memory.allocation, memory.free);
    if (owner_.is_valid()) return owner_;
    memory_.emplace(std::move(memory));
  }
  return wrap(take_memory(), dtype_, {shape_, ndim_}, label.value_or(label_));
}

nb::handle Result::take_memory() {
  if (!owner_.is_valid()) owner_ = nb::cast(std::move(*memory_));
  return owner_;
}

}  // namespace commlib::python
