#include "base/view.h"

#include <algorithm>
#include <cstdlib>
#include <span>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/hash.h"
#include "base/text.h"

namespace commlib {
namespace {

// `Word` is the unit whose bytes a swap reverses: an element, or half of a complex one.
template <size_t Item, size_t Word>
void copy_run(std::byte* to, int64_t to_step, const std::byte* from, int64_t from_step,
              int64_t count, bool swap) {
  if (!swap && to_step == Item && from_step == Item) {
    std::memcpy(to, from, count * Item);
  } else if (!swap) {
    // A long column has a cache line for each element, which the processor fetches too late.
    constexpr int64_t kAhead = 64, kLongRun = 16 << 10, kLine = 64;
    const int64_t step = std::max(std::abs(to_step), std::abs(from_step));
    const std::byte* const strided = std::abs(to_step) == step ? to : from;
    const int64_t strided_step = strided == to ? to_step : from_step;
    const int64_t prefetched = count >= kLongRun && step >= kLine ? count - kAhead : 0;
#pragma GCC unroll 4
    for (int64_t i = 0; i < prefetched; ++i) {
      __builtin_prefetch(strided + (i + kAhead) * strided_step);
      std::memcpy(to + i * to_step, from + i * from_step, Item);
    }
#pragma GCC unroll 4
    for (int64_t i = prefetched; i < count; ++i) {
      std::memcpy(to + i * to_step, from + i * from_step, Item);
    }
  } else {
    for (int64_t i = 0; i < count; ++i) {
      for (size_t word = 0; word < Item; word += Word) {
        const std::byte* first = from + i * from_step + word;
        std::reverse_copy(first, first + Word, to + i * to_step + word);
      }
    }
  }
}

// An opaque element is one more axis, of bytes.
constexpr int kMostAxes = COMMLIB_MAX_DIMS + 1;

auto run_copier(const Shape& shape) {
  if (shape.dtype == COMMLIB_COMPLEX64) return copy_run<8, 4>;
  switch (shape.unit()) {
    case 1:
      return copy_run<1, 1>;
    case 2:
      return copy_run<2, 2>;
    case 4:
      return copy_run<4, 4>;
    case 8:
      return copy_run<8, 8>;
    default:
      return copy_run<16, 8>;
  }
}

}  // namespace

bool Shape::operator==(const Shape& other) const {
  if (dtype != other.dtype || ndim != other.ndim || device != other.device) return false;
  for (int d = 0; d < ndim; ++d) {
    if (dims[d] != other.dims[d]) return false;
  }
  return true;
}

size_t Shape::row_items() const {
  size_t items = 1;
  for (int d = 1; d < ndim; ++d) items *= dims[d];
  return items;
}

Shape Shape::with_rows(int64_t rows) const {
  Shape shape = *this;
  if (!ndim) shape.reset_dims(1);
  shape.dims[0] = rows;
  return shape;
}

uint64_t Shape::hash(int first_dim) const {
  const uint64_t type = is_opaque() ? find_opaque_dtype(dtype)->hash : dtype;
  uint64_t hash = mix(0, type << 16 | device << 8 | std::max<int>(ndim, first_dim));
  for (int d = first_dim; d < ndim; ++d) hash = mix(hash, dims[d]);
  return hash;
}

std::string Shape::text() const {
  std::string text = cat(find_dtype(dtype)->name, "[");
  for (int d = 0; d < ndim; ++d) text += cat(d ? ", " : "", dims[d]);
  return text + (device ? "] on cuda" : "]");
}

int device_of(const commlib_tensor& tensor) {
  constexpr int kPinnedHost = 3, kManaged = 13;
  const int type = tensor.device_type;
  if (type == COMMLIB_DEVICE_CPU || type == 0 || type == kPinnedHost) return 0;
  return type == COMMLIB_DEVICE_CUDA || type == kManaged ? COMMLIB_DEVICE_CUDA : -1;
}

void* allocate_result(const Allocator& allocator, const Shape& shape, int device_id) {
  const int type = shape.device ? shape.device : COMMLIB_DEVICE_CPU;
  const commlib_tensor result = {nullptr, shape.dtype, shape.ndim, shape.dims.data(),
                                 nullptr, type,        device_id,  0};
  void* data =
      allocator.allocate(allocator.allocate_context, &result, shape.bytes(), allocator.label);
  if (!data) throw Error{COMMLIB_NO_MEMORY, cat("no memory for a result of ", shape.text())};
  return data;
}

// The commonest case: a valid, dense tensor of the host's with one dimension. False for any other.
bool View::assign_vector(const commlib_tensor& tensor) {
  if (tensor.ndim != 1 || tensor.flags || tensor.device_type != COMMLIB_DEVICE_CPU ||
      !is_numeric(tensor.dtype) || !tensor.shape || !tensor.data) {
    return false;
  }
  const int64_t item = kDtypes[tensor.dtype].size, extent = tensor.shape[0];
  int64_t bytes;
  if (extent < 0 || __builtin_mul_overflow(item, extent, &bytes) ||
      (tensor.strides && tensor.strides[0] != item)) {
    return false;
  }
  shape_.dtype = tensor.dtype;
  shape_.device = 0;
  *shape_.reset_dims(1) = extent;
  data_ = static_cast<std::byte*>(tensor.data);
  bytes_ = bytes;
  part_bytes_ = 0;
  present_ = dense_ = true;
  swapped_ = false;
  return true;
}

void View::assign_any(const commlib_tensor& tensor, const char* name) {
  if (tensor.flags == COMMLIB_TENSOR_PARTS) return assign_parts(tensor, name);
  part_bytes_ = 0;
  const int device = device_of(tensor);
  if (device < 0) {
    throw Error{COMMLIB_BAD_TYPE,
                cat(name, " is in neither CPU nor CUDA memory (its DLPack device type is ",
                    tensor.device_type, "): copy it to the CPU first")};
  }
  if (tensor.flags & ~uint64_t{COMMLIB_TENSOR_SWAPPED}) {
    throw Error{COMMLIB_BAD_VALUE, cat(name, " has the unknown flags ", tensor.flags)};
  }
  if (!find_dtype(tensor.dtype)) {
    throw Error{COMMLIB_BAD_TYPE, cat(name, " has the unknown dtype ", tensor.dtype)};
  }
  if (device && !is_numeric(tensor.dtype)) {
    throw Error{COMMLIB_BAD_TYPE, cat(name, " has an opaque dtype, so it must be on the CPU")};
  }
  if (tensor.ndim < 0 || tensor.ndim > COMMLIB_MAX_DIMS || (tensor.ndim && !tensor.shape)) {
    throw Error{COMMLIB_BAD_VALUE,
                cat(name, " needs a shape of 0 to ", COMMLIB_MAX_DIMS, " dimensions")};
  }
  shape_.dtype = tensor.dtype;
  shape_.device = static_cast<int16_t>(device);
  int64_t* dims = shape_.reset_dims(tensor.ndim);
  auto bytes = static_cast<int64_t>(shape_.item());
  bool in_order = true;
  for (int d = tensor.ndim - 1; d >= 0; --d) {
    const int64_t extent = dims[d] = tensor.shape[d];
    in_order &= !tensor.strides || tensor.strides[d] == bytes || extent == 1;
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes)) {
      throw Error{COMMLIB_BAD_VALUE, cat(name, " cannot have ", extent, " elements on axis ", d)};
    }
  }
  if (bytes && !tensor.data) throw Error{COMMLIB_BAD_VALUE, cat(name, " has no data")};
  data_ = static_cast<std::byte*>(tensor.data);
  bytes_ = bytes;
  swapped_ = tensor.flags & COMMLIB_TENSOR_SWAPPED;
  dense_ = !bytes || (!device && !swapped_ && in_order);
  if (!dense_) find_axes(tensor, name);
  present_ = true;
}

void View::find_axes(const commlib_tensor& tensor, const char* name) {
  const auto item = static_cast<int64_t>(shape_.item());
  Axis axes[kMostAxes];
  int count = 0;
  if (shape_.is_opaque() && item > 1) axes[count++] = {item, 1};
  int64_t bytes = item;
  for (int d = tensor.ndim - 1; d >= 0; bytes *= shape_.dims[d--]) {
    const int64_t extent = shape_.dims[d], stride = tensor.strides ? tensor.strides[d] : bytes;
    if (extent == 1) continue;
    Axis* inner = count ? &axes[count - 1] : nullptr;
    if (inner && stride == inner->extent * inner->stride) {
      inner->extent *= extent;
    } else {
      axes[count++] = {extent, stride};
    }
  }
  if (!count) axes[count++] = {1, item};
  axes_.assign(axes, axes + count);
  if (!shape_.device) return;
  auto bits = reinterpret_cast<uintptr_t>(data_);
  for (const Axis& axis : axes_) bits |= axis.stride;
  if (swapped_ || bits % (is_complex(shape_.dtype) ? item / 2 : item)) {
    throw Error{COMMLIB_BAD_VALUE,
                cat(name, " is on a device, so it must be aligned and in the native byte order")};
  }
}

void View::assign_parts(const commlib_tensor& tensor, const char* name) {
  commlib_tensor whole = tensor;
  whole.strides = nullptr;
  whole.flags = 0;
  assign(whole, name);
  if (!bytes_) return;
  const int64_t each = tensor.strides ? tensor.strides[0] : 0;
  if (shape_.device || each <= 0 || bytes_ % each || each % shape_.item()) {
    throw Error{COMMLIB_BAD_VALUE,
                cat(name, " is in parts, so it must be on the CPU, and strides[0] must divide it ",
                    "into equal numbers of elements")};
  }
  part_bytes_ = each;
  dense_ = false;
  if (std::ranges::count(parts(), nullptr)) {
    throw Error{COMMLIB_BAD_VALUE, cat(name, " has a part with no data")};
  }
}

void View::assign_remote(void* data, const Shape& shape, const Remote& remote) {
  assign_dense(data, shape);
  const auto item = static_cast<int64_t>(shape.item());
  *axes_.reset(1) = {static_cast<int64_t>(bytes_) / item, item};
  dense_ = !bytes_;
  remote_ = &remote;
}

commlib_layout View::layout() const {
  const bool in_order =
      dense_ || axes_.empty() || (axes_.size() == 1 && size_t(axes_[0].stride) == shape_.item());
  return {data_, bytes_, shape_.dtype, in_order ? 0 : static_cast<int>(axes_.size()), axes_.data()};
}

void View::assign_dense(void* data, const Shape& shape) {
  data_ = static_cast<std::byte*>(data);
  shape_ = shape;
  bytes_ = shape.bytes();
  part_bytes_ = 0;
  present_ = dense_ = true;
  swapped_ = false;
}

void View::copy_parts(size_t offset, size_t size, std::byte* packed, bool to_view) const {
  while (size) {
    const size_t run = std::min(size, part_bytes_ - offset % part_bytes_);
    std::byte* piece = contiguous(offset, run);
    if (piece != packed) std::memcpy(to_view ? piece : packed, to_view ? packed : piece, run);
    packed += run;
    offset += run;
    size -= run;
  }
}

void View::copy_strided(size_t offset, size_t size, std::byte* packed, bool to_view) const {
  if (part_bytes_) return copy_parts(offset, size, packed, to_view);
  if (remote_) return remote_->copy(*this, offset, size, packed, to_view);
  const auto item = static_cast<int64_t>(shape_.unit());
  const auto copy = run_copier(shape_);
  int64_t index[kMostAxes] = {};
  int64_t position = 0;
  int64_t skipped = static_cast<int64_t>(offset) / item;
  for (size_t a = 0; a < axes_.size(); ++a) {
    index[a] = skipped % axes_[a].extent;
    skipped /= axes_[a].extent;
    position += index[a] * axes_[a].stride;
  }
  for (int64_t left = static_cast<int64_t>(size) / item; left;) {
    const int64_t run = std::min(left, axes_[0].extent - index[0]);
    if (to_view) {
      copy(data_ + position, axes_[0].stride, packed, item, run, swapped_);
    } else {
      copy(packed, item, data_ + position, axes_[0].stride, run, swapped_);
    }
    packed += run * item;
    left -= run;
    position -= std::exchange(index[0], 0) * axes_[0].stride;
    for (size_t a = 1; a < axes_.size(); ++a) {
      position += axes_[a].stride;
      if (++index[a] < axes_[a].extent) break;
      position -= std::exchange(index[a], 0) * axes_[a].stride;
    }
  }
}

bool View::is_same(const View& other) const {
  if (data_ != other.data_ || bytes_ != other.bytes_ || dense_ != other.dense_) return false;
  if (part_bytes_ || other.part_bytes_) return part_bytes_ == other.part_bytes_;
  return dense_ ||
         (swapped_ == other.swapped_ && std::ranges::equal(axes_, other.axes_, [](Axis a, Axis b) {
            return a.extent == b.extent && a.stride == b.stride;
          }));
}

// Of a tensor that is not in parts: its lowest address, and the one past its highest.
std::pair<uintptr_t, uintptr_t> View::range() const {
  auto low = reinterpret_cast<uintptr_t>(data_);
  if (dense_) return {low, low + bytes_};
  uintptr_t high = low + shape_.unit();
  for (const Axis& axis : axes_) {
    (axis.stride < 0 ? low : high) += (axis.extent - 1) * axis.stride;
  }
  return {low, high};
}

bool View::overlaps_range(uintptr_t low, uintptr_t high) const {
  if (!part_bytes_) {
    const auto [own_low, own_high] = range();
    return low < own_high && own_low < high;
  }
  return std::ranges::any_of(parts(), [&](const std::byte* part) {
    const auto start = reinterpret_cast<uintptr_t>(part);
    return low < start + part_bytes_ && start < high;
  });
}

bool View::overlaps(const View& other) const {
  if (!bytes_ || !other.bytes_) return false;
  if (other.part_bytes_) return part_bytes_ || other.overlaps(*this);
  const auto [low, high] = other.range();
  return overlaps_range(low, high);
}

bool View::has_overlapping_elements() const {
  if (part_bytes_) {
    std::vector<uintptr_t> starts(parts().size());
    std::memcpy(starts.data(), data_, parts().size_bytes());
    std::ranges::sort(starts);
    const auto overlap = [&](uintptr_t a, uintptr_t b) { return b - a < part_bytes_; };
    return std::ranges::adjacent_find(starts, overlap) != starts.end();
  }
  Axis sorted[kMostAxes];
  Axis* end = std::transform(axes_.begin(), axes_.end(), sorted,
                             [](Axis axis) { return Axis{axis.extent, std::abs(axis.stride)}; });
  std::sort(sorted, end, [](Axis a, Axis b) { return a.stride < b.stride; });
  auto covered = static_cast<int64_t>(shape_.unit());
  for (const Axis& axis : std::span(sorted, end)) {
    if (axis.stride < covered) return true;
    covered += (axis.extent - 1) * axis.stride;
  }
  return false;
}

}  // namespace commlib
