#pragma once

#include <cstddef>

#include "base/dtype.h"

namespace commlib {

// How to read the sources of a reduction. It changes only the speed.
struct ReadHints {
  // Sources of which each cache line gets a byte written back, for the reason that `take` gives.
  const std::byte* const* taken = nullptr;
  int taken_count = 0;
  bool prefetches = false;  // they are too large for the second-level cache
};

// Folds the sources from left to right, and stores the result in every target. A target may be a
// source, but may not overlap one otherwise. Nothing needs to be aligned. 16-bit floats are
// accumulated in float32 and rounded once.
struct Reduction {
  std::byte* const* targets;
  int target_count;
  const std::byte* const* sources;
  int source_count;
  size_t bytes;
  int divisor;  // of a mean; 1 leaves the sum
  ReadHints hints = {};
};

using Kernel = void (*)(const Reduction&);

// How to copy a part of a tensor. Between an EPYC's chiplets the wrong way is four times as slow.
enum class Copy {
  kPlain,
  kTake,  // see KernelSet::take
  kPush,  // to lines that another core holds: it replaces them whole, and does not fetch them first
  kStream,  // past the cache, for a tensor that is too large for it
};

struct KernelSet {
  const char* name;
  Kernel kernels[kDtypeCount][kOpCount];  // null where the reduction is not defined
  // Copies whole cache lines to an aligned address, past the cache. It may be null.
  void (*stream)(std::byte* to, const std::byte* from, size_t bytes);

  // Between cores this is up to a quarter faster than the string instructions that memcpy picks.
  void copy(std::byte* to, const std::byte* from, size_t bytes) const {
    kernels[COMMLIB_UINT64][COMMLIB_SUM]({&to, 1, &from, 1, bytes, 1});
  }
  // The same for any size and alignment. A later store makes all of it visible to other cores.
  void copy(std::byte* to, const std::byte* from, size_t bytes, Copy how) const;
  // A copy by the only reader of memory that another core will fill again. It writes each line
  // back, and so takes it over. Between an EPYC's chiplets, to refill lines that a reader still
  // shares is six times as slow.
  void take(std::byte* to, std::byte* from, size_t bytes) const {
    std::byte* const targets[] = {to, from};
    kernels[COMMLIB_UINT64][COMMLIB_SUM]({targets, 2, &from, 1, bytes, 1});
  }
  void run(int dtype, int op, const Reduction& reduction) const;
};

// "auto" gives the best that this processor can run.
const KernelSet& find_kernels(const char* name);
// Best first, ending in null.
const char* const* runnable_kernels();

}  // namespace commlib
