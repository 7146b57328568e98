#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace commlib {

// A range of a tensor's bytes.
struct Part {
  size_t offset = 0;
  size_t size = 0;

  // At most `limit` bytes, from `at` on. Empty past the end.
  Part piece(size_t at, size_t limit) const {
    at = std::min(at, size);
    return {offset + at, std::min(limit, size - at)};
  }
};

// The part of `bytes` that `rank` reduces. Whole cache lines, so that no two ranks write to one.
inline Part reduced_by(int rank, int ranks, size_t bytes) {
  const size_t share = (bytes + 64 * ranks - 1) / (64 * ranks) * 64;
  return Part{0, bytes}.piece(rank * share, share);
}

// Where a collective's bytes go, once the ranks agree.
struct Plan {
  explicit Plan(int ranks) : send(ranks), receive(ranks), offers(ranks) {}

  // By rank: the part of `in` that it gets or reduces, and the part of `out` that comes from it.
  std::vector<Part> send, receive;
  size_t longest = 0;         // of all the parts of all ranks
  bool prestaged = false;     // by the first back end, on all ranks that contribute
  bool may_overflow = false;  // a partial sum of a mean, if it is stored in the tensor's dtype
  // In an alltoall, by rank: where its input has this rank's part, and where its output takes it.
  std::vector<size_t> in_input, in_output;
  // By rank: Signature::offers, or zero if it shares no memory with this one.
  std::vector<uint8_t> offers;
  bool has_offers = false;
};

}  // namespace commlib
