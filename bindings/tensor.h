// From Python objects to the C API's tensors. A plain NumPy array or PyTorch CPU tensor is handled
// here, with no Python frame; commlib.communicator.tensors knows about everything else.
#pragma once

#include <nanobind/ndarray.h>

#include <optional>

#include "errors.h"

namespace commlib::python {

// An argument, whose memory stays in place for as long as this lives.
class Tensor {
 public:
  Tensor() {}
  Tensor(const Tensor&) = delete;

  // `name` is for errors.
  void borrow(nb::handle object, const char* name, bool writable);
  // A vector over a `bytes` object, whose elements are single bytes.
  void hold_bytes(nb::object bytes, int dtype);
  // Spares a second borrow() of the same object, for writing. False if that is needed after all.
  bool make_writable();
  // For a call that goes on while the program runs, and perhaps gives the tensor other data.
  void hold_storage();
  void release();
  // Hands over the object that keeps the memory in place. Null if there is no tensor.
  nb::object take_keeper() { return std::move(keeper_); }

  // Whether the ranges of addresses that the two span have any in common.
  bool may_overlap(const Tensor& other) const;

  const commlib_tensor* get() const { return present_ ? &tensor_ : nullptr; }
  // Which of Python's tensor types it was.
  uint32_t label() const { return label_; }
  bool is_mutable() const { return mutable_; }
  // Its commlib.communicator.devices.Device. Null on the host.
  const nb::object& device() const { return device_; }

 private:
  void borrow_other(nb::handle object, const char* name, bool writable);
  // A negative `dtype` is taken from the buffer.
  bool from_buffer(nb::handle object, int dtype);
  void from_dlpack(nb::handle capsule, const char* name);

  commlib_tensor tensor_;
  bool present_ = false, plain_ = true, mutable_ = true, readonly_ = false;
  uint32_t label_ = 0;
  nb::object device_;
  nb::object keeper_;  // a plain array, its storage, or a capsule that owns an export
  int64_t shape_[COMMLIB_MAX_DIMS], strides_[COMMLIB_MAX_DIMS];
};

// The stream that a Tensor::device()'s framework is using now, or COMMLIB_NO_STREAM.
void* stream_of(nb::handle device);

}  // namespace commlib::python
