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
  ~Tensor() { release(); }

  // `name` is for errors.
  void borrow(nb::handle object, const char* name, bool writable);
  // Spares a second borrow() of the same object, for writing. False if that is needed after all.
  bool make_writable();
  // For a call that goes on while the program runs, and perhaps gives the tensor other data.
  void hold_storage();
  void release();
  // An object that keeps the memory in place as this does, or None if there is no tensor.
  nb::object keeper() const;

  const commlib_tensor* get() const { return present_ ? &tensor_ : nullptr; }
  // Which of Python's tensor types it was.
  uint32_t label() const { return label_; }
  bool is_mutable() const { return mutable_; }
  // Its commlib.communicator.devices.Device. Null on the host.
  const nb::object& device() const { return device_; }

 private:
  bool from_buffer(nb::handle object);
  void from_dlpack(nb::handle capsule, const char* name);

  commlib_tensor tensor_;
  bool present_ = false, plain_ = true, mutable_ = true, has_buffer_ = false, readonly_ = false;
  uint32_t label_ = 0;
  nb::object device_;
  // One of these three holds the memory.
  nb::object array_;  // a plain one, or its storage
  Py_buffer buffer_;
  std::optional<nb::ndarray<nb::ro>> dlpack_;
  int64_t shape_[COMMLIB_MAX_DIMS], strides_[COMMLIB_MAX_DIMS];
};

// The stream that a Tensor::device()'s framework is using now, or COMMLIB_NO_STREAM.
void* stream_of(nb::handle device);

}  // namespace commlib::python
