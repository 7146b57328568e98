#include <algorithm>

#include "elements.h"
#include "kernels.h"

namespace commlib::cuda {
namespace {

constexpr unsigned kThreads = 256;
// Enough to fill any device. Threads loop over the rest.
constexpr size_t kMostBlocks = 4096;

template <class T, size_t Count = kVectorBytes / sizeof(T)>
struct alignas(Count > 1 ? kVectorBytes : alignof(T)) Lanes {
  static constexpr size_t count = Count;
  T values[Count];
};

template <class T>
using Lane = Lanes<T, 1>;

template <class Body>
__global__ void __launch_bounds__(kThreads) run(const Body body) {
  body();
}

template <class Body>
void launch(Body body, size_t blocks, cudaStream_t stream) {
  static_assert(sizeof body <= 4096, "the limit on a kernel's arguments");
  if (!blocks) return;
  void* arguments[] = {&body};
  check(cudaLaunchKernel(run<Body>, dim3(blocks), dim3(kThreads), arguments, 0, stream),
        "launch a kernel");
}

size_t blocks_for(size_t items) { return std::min((items + kThreads - 1) / kThreads, kMostBlocks); }

COMMLIB_KERNEL_CODE size_t grid_thread() { return size_t{blockIdx.x} * kThreads + threadIdx.x; }
COMMLIB_KERNEL_CODE size_t grid_threads() { return size_t{gridDim.x} * kThreads; }

template <class Unit, class Byte>
COMMLIB_KERNEL_CODE auto& at(Byte* address) {
  return *reinterpret_cast<std::conditional_t<std::is_const_v<Byte>, const Unit, Unit>*>(address);
}

// Gives `each` this thread's share of `bytes`: whole vectors if all `addresses`, or-ed together,
// allow, and single elements for the rest. Neighbouring threads get neighbouring units.
template <class T, class Each>
COMMLIB_KERNEL_CODE void for_units(size_t bytes, uintptr_t addresses, size_t thread, size_t threads,
                                   Each each) {
  const size_t vectors = addresses % kVectorBytes ? 0 : bytes / kVectorBytes * kVectorBytes;
  for (size_t offset = thread * kVectorBytes; offset < vectors; offset += threads * kVectorBytes) {
    each(Lanes<T>{}, offset);
  }
  for (size_t offset = vectors + thread * sizeof(T); offset < bytes;
       offset += threads * sizeof(T)) {
    each(Lane<T>{}, offset);
  }
}

template <class T, size_t Count>
COMMLIB_KERNEL_CODE Lanes<T, Count> scaled(Lanes<T, Count> unit, double scale) {
  if (scale == 1) return unit;
  for (T& value : unit.values) value = narrow<T>(times(widen(value), scale));
  return unit;
}

// Each block copies one tile, so that tensors of any mix of sizes keep the device evenly busy.
template <class T>
struct ScaledCopies {
  static constexpr int kMost = 128;
  static constexpr size_t kTile = 4 * kThreads * kVectorBytes;

  Copy copies[kMost];
  unsigned first_tile[kMost + 1];
  int count;
  double scale;

  COMMLIB_KERNEL_CODE void operator()() const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_tile[middle] <= blockIdx.x ? low : high) = middle;
    }
    const size_t start = (blockIdx.x - first_tile[low]) * kTile;
    const size_t left = copies[low].bytes - start;
    const std::byte* from = copies[low].from + start;
    std::byte* to = copies[low].to + start;
    for_units<T>(left < kTile ? left : kTile, uintptr_t(from) | uintptr_t(to), threadIdx.x,
                 kThreads, [=, scale = scale]<class Unit>(Unit, size_t offset) {
                   at<Unit>(to + offset) = scaled(at<Unit>(from + offset), scale);
                 });
  }
};

template <class T>
struct StridedCopy {
  std::byte* data;
  commlib_axis axes[COMMLIB_MAX_DIMS];
  int axis_count;
  size_t first, count;  // elements
  std::byte* packed;
  bool to_tensor;
  double scale;

  COMMLIB_KERNEL_CODE void operator()() const {
    for (size_t i = grid_thread(); i < count; i += grid_threads()) {
      std::byte* element = data;
      auto index = static_cast<int64_t>(first + i);
      for (int a = 0; a < axis_count; ++a) {
        element += index % axes[a].extent * axes[a].stride;
        index /= axes[a].extent;
      }
      std::byte* slot = packed + i * sizeof(T);
      at<Lane<T>>(to_tensor ? element : slot) =
          scaled(at<Lane<T>>(to_tensor ? slot : element), scale);
    }
  }
};

template <class T>
struct Folding {
  Fold fold;

  template <class Unit>
  COMMLIB_KERNEL_CODE void operator()(Unit unit, size_t offset) const {
    decltype(widen(T{})) totals[Unit::count];
    unit = at<Unit>(fold.sources + offset);
    for (size_t i = 0; i < Unit::count; ++i) totals[i] = widen(unit.values[i]);
    for (int source = 1; source < fold.source_count; ++source) {
      unit = at<Unit>(fold.sources + source * fold.stride + offset);
      for (size_t i = 0; i < Unit::count; ++i) {
        totals[i] = combine(fold.op, totals[i], widen(unit.values[i]));
      }
    }
    for (size_t i = 0; i < Unit::count; ++i) {
      unit.values[i] = narrow<T>(fold.divisor == 1 ? totals[i] : divided(totals[i], fold.divisor));
    }
    at<Unit>(fold.target + offset) = unit;
  }

  COMMLIB_KERNEL_CODE void operator()() const {
    for_units<T>(fold.bytes, uintptr_t(fold.sources) | fold.stride | uintptr_t(fold.target),
                 grid_thread(), grid_threads(), *this);
  }
};

struct Filling {
  // Few, because each reads the flag from the host's memory, and it is almost never set.
  static constexpr size_t kMostBlocks = 4;

  const int* flag;
  uint8_t value;
  std::byte* data;
  size_t bytes;

  template <class Unit>
  COMMLIB_KERNEL_CODE void operator()(Unit unit, size_t offset) const {
    for (uint8_t& byte : unit.values) byte = value;
    at<Unit>(data + offset) = unit;
  }

  COMMLIB_KERNEL_CODE void operator()() const {
    if (!__ldcv(flag)) return;
    for_units<uint8_t>(bytes, uintptr_t(data), grid_thread(), grid_threads(), *this);
  }
};

}  // namespace

void load_kernels() {
  cudaFuncAttributes ignored;
  check(cudaFuncGetAttributes(&ignored, run<Filling>), "load a kernel");
  for (int dtype = 0; dtype <= COMMLIB_COMPLEX128; ++dtype) {
    with_type(dtype, [&]<class T>(T) {
      check(cudaFuncGetAttributes(&ignored, run<ScaledCopies<T>>), "load a kernel");
      check(cudaFuncGetAttributes(&ignored, run<StridedCopy<T>>), "load a kernel");
      check(cudaFuncGetAttributes(&ignored, run<Folding<T>>), "load a kernel");
    });
  }
}

void copy_scaled(int dtype, std::span<const Copy> copies, double scale, cudaStream_t stream) {
  with_type(dtype, [&]<class T>(T) {
    for (size_t next = 0; next < copies.size();) {
      ScaledCopies<T> body = {};
      body.scale = scale;
      for (; next < copies.size() && body.count < body.kMost; ++next, ++body.count) {
        body.copies[body.count] = copies[next];
        body.first_tile[body.count + 1] =
            body.first_tile[body.count] + (copies[next].bytes + body.kTile - 1) / body.kTile;
      }
      launch(body, body.first_tile[body.count], stream);
    }
  });
}

void copy_strided(const commlib_layout& tensor, commlib_part part, std::byte* packed,
                  bool to_tensor, double scale, cudaStream_t stream) {
  with_type(tensor.dtype, [&]<class T>(T) {
    StridedCopy<T> body = {static_cast<std::byte*>(tensor.data),
                           {},
                           tensor.axis_count,
                           part.offset / sizeof(T),
                           part.size / sizeof(T),
                           packed,
                           to_tensor,
                           scale};
    std::copy_n(tensor.axes, tensor.axis_count, body.axes);
    launch(body, blocks_for(body.count), stream);
  });
}

void fold(int dtype, const Fold& what, cudaStream_t stream) {
  with_type(dtype, [&]<class T>(T) {
    launch(Folding<T>{what}, blocks_for((what.bytes + kVectorBytes - 1) / kVectorBytes), stream);
  });
}

void fill_if(const int* flag, uint8_t value, std::byte* data, size_t bytes, cudaStream_t stream) {
  const size_t blocks = blocks_for((bytes + kVectorBytes - 1) / kVectorBytes);
  launch(Filling{flag, value, data, bytes}, std::min(blocks, Filling::kMostBlocks), stream);
}

}  // namespace commlib::cuda
