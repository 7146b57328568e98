// Each of these queues kernels on `stream`. Memory must be aligned for its dtype.
#pragma once

#include <cstddef>
#include <span>

#include "check.h"

namespace commlib::cuda {

// CUDA loads a kernel at its first launch, which may wait for the kernels that are running. Behind
// one of NCCL's, that wait would depend on the other ranks.
void load_kernels();

struct Copy {
  const std::byte* from;
  std::byte* to;
  size_t bytes;
};

// Makes many copies in few launches. A `scale` of 1 leaves every bit as it is.
void copy_scaled(int dtype, std::span<const Copy> copies, double scale, cudaStream_t stream);

// Copies a part of a tensor that has axes to `packed`, or from it.
void copy_strided(const commlib_layout& tensor, commlib_part part, std::byte* packed,
                  bool to_tensor, double scale, cudaStream_t stream);

// Reduces `source_count` runs of `bytes`, each `stride` after the last, from first to last, and
// divides by `divisor`. The target may be one of them.
struct Fold {
  const std::byte* sources;
  int source_count;
  size_t stride;
  size_t bytes;
  std::byte* target;
  int op;
  double divisor;
};
void fold(int dtype, const Fold& what, cudaStream_t stream);

// If `flag` is set when the stream gets here, sets each byte of the memory to `value`.
void fill_if(const int* flag, uint8_t value, std::byte* data, size_t bytes, cudaStream_t stream);

// The kernels move this many bytes at once where addresses and strides are multiples of it.
inline constexpr size_t kVectorBytes = 16;

}  // namespace commlib::cuda
