#pragma once

#include <atomic>
#include <cstdint>

#include "base/notifier.h"
#include "kernels/kernels.h"
#include "transport/link.h"

namespace commlib {

// The head of a circular buffer with one writer and one reader. Its bytes follow it.
// Processors fetch cache lines in pairs, hence the 128.
struct Ring {
  alignas(128) std::atomic<uint64_t> consumed;

  std::byte* bytes() { return reinterpret_cast<std::byte*>(this + 1); }
};

// A link over two rings in shared memory. A rank's link to itself uses one ring for both.
//
// Each write is a record that starts on a cache line, and never wraps. Its first word is a stamp:
// the position at which it ends, counted over all laps. The reader polls that word, so a small
// message reaches it with one cache miss.
class RingLink final : public Link {
 public:
  // `capacity` is a power of two.
  RingLink(Ring& out, Ring& in, size_t capacity, const Notifier& notifier, WakeFlag& peer_flag,
           const KernelSet& kernels)
      : out_(out),
        in_(in),
        capacity_(capacity),
        notifier_(notifier),
        peer_flag_(peer_flag),
        kernels_(kernels) {}

  size_t write(std::span<const iovec> pieces) override;
  size_t read(std::byte* to, size_t size) override;

 private:
  std::byte* at(Ring& ring, uint64_t position) const {
    return ring.bytes() + (position & (capacity_ - 1));
  }
  std::atomic_ref<uint64_t> stamp_at(Ring& ring, uint64_t position) const {
    return std::atomic_ref(*reinterpret_cast<uint64_t*>(at(ring, position)));
  }
  // Whether a record at `start` could end at `stamp`. One from an earlier lap cannot.
  bool is_stamp(uint64_t stamp, uint64_t start) const;

  Ring& out_;
  Ring& in_;
  const size_t capacity_;
  const Notifier& notifier_;
  WakeFlag& peer_flag_;
  const KernelSet& kernels_;
  uint64_t written_ = 0;
  uint64_t peer_consumed_ = 0;  // a copy, so that the peer's cache line is fetched only when needed
  uint64_t consumed_ = 0, announced_ = 0;
  size_t unread_ = 0;  // of the record that is being read
};

}  // namespace commlib
