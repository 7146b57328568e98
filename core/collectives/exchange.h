#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "collectives/call.h"

namespace commlib {

// What a rank says about its call. agreement.cpp gives the fields their meanings.
struct Signature {
  uint64_t hash : 62 = 0;
  uint64_t offers : 2 = 0;  // see MappedTensors
  int64_t in = 0;
  int64_t out = 0;
};

struct Record {
  Signature signature;
  std::span<const std::byte> payload;
};

// Gives every rank one small record from each. It starts every collective, and its pattern is
// the same whatever the call, so it completes even if the ranks disagree.
class Exchange {
 public:
  Exchange(int ranks, size_t inline_limit) : inline_limit(inline_limit), records(ranks) {}
  virtual ~Exchange() = default;

  // The most that a payload holds beside `inline_limit` bytes of a tensor.
  static constexpr size_t extra_room(int ranks) { return 1024 + 8 * static_cast<size_t>(ranks); }

  // Where to write this rank's next payload.
  virtual std::byte* prepare(size_t size) = 0;
  virtual Task run(Call& call, Signature signature) = 0;
  // The ranks that have not joined the exchange under way, where that can be seen.
  virtual std::vector<int> absent() const { return {}; }

  const size_t inline_limit;
  // By rank. The payloads are valid until the next prepare().
  std::vector<Record> records;
};

}  // namespace commlib
