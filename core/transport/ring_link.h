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
  alignas(128) std::atomic<uint64_t> written;
  alignas(128) std::atomic<uint64_t> consumed;

  std::byte* bytes() { return reinterpret_cast<std::byte*>(this + 1); }
};

// A link over two rings in shared memory. A rank's link to itself uses one ring for both.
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
  Ring& out_;
  Ring& in_;
  const size_t capacity_;
  const Notifier& notifier_;
  WakeFlag& peer_flag_;
  const KernelSet& kernels_;
  // Private copies of the counters, so that the peer's cache lines are fetched only when needed.
  uint64_t written_ = 0, peer_consumed_ = 0;
  uint64_t consumed_ = 0, peer_written_ = 0, announced_ = 0;
};

}  // namespace commlib
