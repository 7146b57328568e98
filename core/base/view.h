#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <utility>

#include "base/dtype.h"
#include "base/small_array.h"
#include "commlib/plugin_device.h"

namespace commlib {

// A tensor's type, without its memory.
struct Shape {
  SmallArray<int64_t, 4> dims;
  int32_t dtype = 0;
  int16_t device = 0;  // COMMLIB_DEVICE_CUDA, or zero for any memory of the host
  int16_t ndim = 0;    // set it with reset_dims()

  Shape() {}
  // Returns the extents, which are uninitialised.
  int64_t* reset_dims(int count) {
    int64_t* extents = dims.reset(count);
    ndim = static_cast<int16_t>(count);
    return extents;
  }
  bool operator==(const Shape& other) const;

  bool is_opaque() const { return dtype >= kDtypeCount; }
  size_t item() const { return is_opaque() ? find_opaque_dtype(dtype)->size : kDtypes[dtype].size; }
  // The least that a tensor can be cut into: an element, or a byte of an opaque one.
  size_t unit() const { return is_opaque() ? 1 : kDtypes[dtype].size; }
  // A 0-d tensor counts as one row.
  int64_t rows() const { return ndim ? dims[0] : 1; }
  size_t row_bytes() const { return ndim > 1 ? item() * row_items() : item(); }
  size_t bytes() const { return rows() * row_bytes(); }
  Shape with_rows(int64_t rows) const;
  // Of the dtype, the device, the number of dimensions, and the extents from `first_dim` on.
  uint64_t hash(int first_dim = 0) const;
  // "float32[3, 4]", and perhaps " on cuda"
  std::string text() const;

 private:
  size_t row_items() const;
};

// What Shape::device is for a descriptor. Negative if we cannot reach that memory.
int device_of(const commlib_tensor& tensor);

// The fields of commlib_options by these names.
struct Allocator {
  decltype(commlib_options::allocate) allocate = nullptr;
  void* allocate_context = nullptr;
  uint32_t label = 0;
};

// Asks the caller's allocator. Throws if it has nothing.
void* allocate_result(const Allocator& allocator, const Shape& shape, int device_id);

class View;

// Copies pieces of memory that this process cannot address.
class Remote {
 public:
  virtual void copy(const View& view, size_t offset, size_t size, std::byte* host,
                    bool to_view) const = 0;

 protected:
  ~Remote() = default;
};

// A caller's tensor, seen as the bytes of a C-ordered array in this machine's byte order.
// Algorithms move it a piece at a time, so neither an awkward layout nor a device costs a whole
// copy. Offsets and sizes are multiples of Shape::unit().
class View {
 public:
  View() {}
  // Checks the descriptor. `name` is for the error.
  void assign(const commlib_tensor& tensor, const char* name) {
    if (!assign_vector(tensor)) assign_any(tensor, name);
  }
  // Host memory, even if it is a staged copy of a tensor on a device.
  void assign_dense(void* data, const Shape& shape);
  // A device's memory, in C order.
  void assign_remote(void* data, const Shape& shape, const Remote& remote);
  // A tensor on a device needs this before it is read or written.
  void reach_through(const Remote& remote) { remote_ = shape_.device ? &remote : nullptr; }

  explicit operator bool() const { return present_; }
  const Shape& shape() const { return shape_; }
  size_t bytes() const { return bytes_; }
  // For a plugin. Valid while this is.
  commlib_layout layout() const;
  // The memory itself if it is the host's and is laid out as seen, and otherwise null.
  std::byte* dense() const { return dense_ ? data_ : nullptr; }

  // The same for one piece, which may also lie within a part of a tensor in parts.
  std::byte* contiguous(size_t offset, size_t size) const {
    if (dense_) return data_ + offset;
    if (!part_bytes_ || !size || offset % part_bytes_ + size > part_bytes_) return nullptr;
    return parts()[offset / part_bytes_] + offset % part_bytes_;
  }

  void read(size_t offset, size_t size, std::byte* to) const {
    if (!size) return;
    if (dense_) {
      std::memcpy(to, data_ + offset, size);
    } else {
      copy_strided(offset, size, to, false);
    }
  }
  // Does nothing if `from` is that very piece.
  void write(size_t offset, size_t size, const std::byte* from) const {
    if (!size) return;
    if (!dense_) {
      copy_strided(offset, size, const_cast<std::byte*>(from), true);
    } else if (from != data_ + offset) {
      std::memcpy(data_ + offset, from, size);
    }
  }
  // The piece itself, or a copy in `scratch`.
  const std::byte* source(size_t offset, size_t size, std::byte* scratch) const {
    if (const std::byte* piece = contiguous(offset, size)) return piece;
    read(offset, size, scratch);
    return scratch;
  }
  // Where to produce a piece, before passing it to write().
  std::byte* target(size_t offset, std::byte* scratch) const {
    return dense_ ? data_ + offset : scratch;
  }
  std::byte* target(size_t offset, size_t size, std::byte* scratch) const {
    std::byte* piece = contiguous(offset, size);
    return piece ? piece : scratch;
  }

  bool is_same(const View& other) const;
  // These two may err towards true.
  bool overlaps(const View& other) const;
  bool overlaps_itself() const { return !dense_ && has_overlapping_elements(); }

 private:
  std::span<std::byte* const> parts() const {
    return {reinterpret_cast<std::byte* const*>(data_), bytes_ / part_bytes_};
  }
  bool assign_vector(const commlib_tensor& tensor);
  void assign_any(const commlib_tensor& tensor, const char* name);
  void find_axes(const commlib_tensor& tensor, const char* name);
  void assign_parts(const commlib_tensor& tensor, const char* name);
  void copy_parts(size_t offset, size_t size, std::byte* packed, bool to_view) const;
  void copy_strided(size_t offset, size_t size, std::byte* packed, bool to_view) const;
  bool has_overlapping_elements() const;
  bool overlaps_range(uintptr_t low, uintptr_t high) const;
  std::pair<uintptr_t, uintptr_t> range() const;

  std::byte* data_ = nullptr;
  size_t bytes_ = 0;
  size_t part_bytes_ = 0;  // if it is in parts, whose addresses are then at `data_`
  const Remote* remote_ = nullptr;
  Shape shape_;
  // Unless dense: the layout with unit axes dropped and adjoining ones merged, innermost first.
  using Axis = commlib_axis;
  [[no_unique_address]] SmallArray<Axis, 0> axes_;
  bool present_ = false;
  bool dense_ = true;
  bool swapped_ = false;
};

}  // namespace commlib
