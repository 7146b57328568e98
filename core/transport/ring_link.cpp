#include "transport/ring_link.h"

#include <algorithm>
#include <cstring>

#include "base/processor.h"

namespace commlib {
namespace {

constexpr size_t kLine = 64, kStamp = sizeof(uint64_t);
// 16 KiB and their headers take two.
constexpr size_t kLeastPart = (8 << 10) + 256;
// How much of the next record's place the writer takes into its cache ahead of time. A longer
// record is read with KernelSet::take instead.
constexpr size_t kMostPrefetched = 2 << 10;

uint64_t whole_lines(uint64_t bytes) { return (bytes + kLine - 1) & ~(kLine - 1); }

}  // namespace

bool RingLink::is_stamp(uint64_t stamp, uint64_t start) const {
  return stamp > start + kStamp && stamp <= (start | (capacity_ - 1)) + 1;
}

size_t RingLink::write(std::span<const iovec> pieces) {
  // In parts, so that the reader copies one while the writer fills the next.
  const size_t part =
      whole_lines(std::min(capacity_ / 4, std::max<size_t>(pieces.back().iov_len / 4, kLeastPart)));
  const uint64_t start = written_;
  // The line after the record must be free too, for the next stamp.
  if (start + part + kLine > peer_consumed_ + capacity_) peer_consumed_ = out_.consumed.load();
  const uint64_t limit =
      std::min({start + part, (peer_consumed_ & ~(kLine - 1)) + capacity_ - kLine,
                (start | (capacity_ - 1)) + 1});
  if (limit <= start) return 0;

  // The first line is written last and in one go, because the reader keeps taking it away.
  std::byte first[kLine] = {};
  std::byte* const record = at(out_, start);
  size_t size = kStamp;
  for (const iovec& piece : pieces) {
    const auto* from = static_cast<const std::byte*>(piece.iov_base);
    const size_t count = std::min<size_t>(piece.iov_len, limit - start - size);
    const size_t in_first = size < kLine ? std::min(count, kLine - size) : 0;
    if (in_first) std::memcpy(first + size, from, in_first);
    if (count > in_first) std::memcpy(record + size + in_first, from + in_first, count - in_first);
    size += count;
  }
  if (size == kStamp) return 0;
  written_ = start + whole_lines(size);
  // Data from the last lap may look like the next record's stamp.
  const auto next = stamp_at(out_, written_);
  if (is_stamp(next.load(std::memory_order_relaxed), written_))
    next.store(0, std::memory_order_relaxed);
  std::memcpy(record + kStamp, first + kStamp, kLine - kStamp);
  stamp_at(out_, start).store(start + size);
  notifier_.notify(peer_flag_);

  const uint64_t ahead = std::min(written_ + kLine + std::min(size + kLine, kMostPrefetched),
                                  peer_consumed_ + capacity_);
  for (uint64_t line = written_ + kLine; line < ahead; line += kLine) {
    prefetch_for_writing(at(out_, line));
  }
  return size - kStamp;
}

size_t RingLink::read(std::byte* to, size_t size) {
  if (!unread_) {
    const uint64_t stamp = stamp_at(in_, consumed_).load();
    if (!is_stamp(stamp, consumed_)) return 0;
    consumed_ += kStamp;
    unread_ = stamp - consumed_;
  }
  size = std::min(size, unread_);
  if (size < kMostPrefetched) {
    std::memcpy(to, at(in_, consumed_), size);
  } else {
    kernels_.take(to, at(in_, consumed_), size);
  }
  consumed_ += size;
  unread_ -= size;
  if (!unread_) consumed_ = whole_lines(consumed_);
  if (consumed_ - announced_ >= capacity_ / 8) {
    in_.consumed.store(announced_ = consumed_);
    notifier_.notify(peer_flag_);
  }
  return size;
}

}  // namespace commlib
