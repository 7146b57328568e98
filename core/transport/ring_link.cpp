#include "transport/ring_link.h"

#include <algorithm>
#include <cstring>

namespace commlib {

// The writer is about to append to the line that a short read ends in.
constexpr size_t kLeastTaken = 512;
constexpr size_t kLeastPart = 6 << 10;

size_t RingLink::write(std::span<const iovec> pieces) {
  // In parts, so that the reader copies one while the writer fills the next.
  const size_t part =
      std::min(capacity_ / 4, std::max<size_t>(pieces.back().iov_len / 4, kLeastPart));
  if (written_ + part > peer_consumed_ + capacity_) peer_consumed_ = out_.consumed.load();
  const uint64_t start = written_;
  const uint64_t limit = std::min(start + part, peer_consumed_ + capacity_);
  for (const iovec& piece : pieces) {
    const auto* from = static_cast<const std::byte*>(piece.iov_base);
    for (size_t left = std::min<size_t>(piece.iov_len, limit - written_); left;) {
      const size_t at = written_ & (capacity_ - 1), size = std::min(left, capacity_ - at);
      std::memcpy(out_.bytes() + at, from, size);
      from += size;
      left -= size;
      written_ += size;
    }
  }
  if (written_ == start) return 0;
  out_.written.store(written_);
  notifier_.notify(peer_flag_);
  return written_ - start;
}

size_t RingLink::read(std::byte* to, size_t size) {
  if (consumed_ == peer_written_) peer_written_ = in_.written.load();
  const size_t at = consumed_ & (capacity_ - 1);
  size = std::min<size_t>({size, peer_written_ - consumed_, capacity_ - at, capacity_ / 4});
  if (!size) return 0;
  if (size < kLeastTaken) {
    std::memcpy(to, in_.bytes() + at, size);
  } else {
    kernels_.take(to, in_.bytes() + at, size);
  }
  consumed_ += size;
  if (consumed_ - announced_ >= capacity_ / 8) {
    in_.consumed.store(announced_ = consumed_);
    notifier_.notify(peer_flag_);
  }
  return size;
}

}  // namespace commlib
