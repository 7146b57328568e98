// From the core's memory to the caller's type of tensor.
#pragma once

#include <optional>
#include <span>

#include "tensor.h"

namespace commlib::python {

// Bytes that a NumPy array is made over, and that are freed with it.
struct Memory {
  Memory(void* data, size_t size, void* allocation, void (*free)(void*))
      : data(data), size(size), allocation(allocation), free(free) {}
  Memory(Memory&& other) : Memory(other.data, other.size, other.allocation, other.free) {
    other.allocation = nullptr;
  }
  ~Memory() {
    if (allocation) free(allocation);
  }

  void* data;
  size_t size;
  void* allocation;
  void (*free)(void*);
};

void bind_memory(nb::module_& module);

nb::object to_tuple(std::span<const int64_t> shape);

// A tensor over a Memory, of the type that `label` names. Zero names a NumPy array.
nb::object wrap(nb::handle memory, int dtype, std::span<const int64_t> shape, uint32_t label);

// A result that the core asks us for. On the host that may be on a thread that must not take the
// GIL. On a device it is on the caller's, and the tensor's framework allocates it.
class Result {
 public:
  Result() {}

  static void* allocate(void* self, const commlib_tensor* result, size_t bytes, uint32_t label);
  // Hands the memory over to a tensor of the type that `label` names, or else the core's label.
  // None if nothing was allocated.
  nb::object take(std::optional<uint32_t> label);
  // Hands the host's memory over to an object with the buffer protocol.
  nb::handle take_memory();

  int dtype() const { return dtype_; }
  uint32_t label() const { return label_; }

  nb::object device;  // of the call's tensors, if it is not the host
  Tensor on_device;
  bool is_wanted = true;

 private:
  void* allocate_on_device(const commlib_tensor& result, uint32_t label);

  std::optional<Memory> memory_;
  // Of the memory, once it has been taken: a conversion may fail and be repeated.
  nb::object owner_;
  int dtype_ = 0;
  uint32_t label_ = 0;
  size_t ndim_ = 0;
  int64_t shape_[COMMLIB_MAX_DIMS];
};

}  // namespace commlib::python
