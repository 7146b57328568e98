// PyTorch's CPU tensors, read and made with no Python frame, and with nothing compiled against it.
#pragma once

#include <span>

#include "errors.h"

namespace commlib::python {

// Label.TORCH in commlib.communicator.tensors.
inline constexpr uint32_t kTorchLabel = 3;

// Call it once PyTorch is imported. Until then, describe_torch takes nothing.
void learn_torch();

// Takes a dense Tensor or Parameter on the CPU whose memory holds its values, and returns false for
// any other object. `shape` and `strides` get COMMLIB_MAX_DIMS entries at most.
bool describe_torch(nb::handle object, commlib_tensor& tensor, int64_t* shape, int64_t* strides);

// Without this, a backward pass that saved the tensor would use its new values silently.
void increment_version(nb::handle tensor);

// What keeps a tensor's memory, even if the tensor is given other data.
nb::object storage_of(nb::handle tensor);

// A C-ordered tensor that calls `free(allocation)` at its end, on any thread. Null if this PyTorch
// cannot make one here, and the memory is then still the caller's.
nb::object make_torch(void* data, int dtype, std::span<const int64_t> shape, void*& allocation,
                      void (*free)(void*));

}  // namespace commlib::python
