#pragma once

#include <atomic>
#include <cstddef>
#include <new>
#include <span>
#include <utility>

namespace commlib {

// Encrypted bytes on their way between OpenSSL and a socket, several records for each system call.
// It holds memory only while it holds bytes, so an idle connection has none.
class RecordBuffer {
 public:
  // Eight full records, and an alert.
  static constexpr size_t kCapacity = 130 << 10;

  RecordBuffer() = default;
  RecordBuffer(const RecordBuffer&) = delete;
  ~RecordBuffer() { clear(); }

  bool empty() const { return begin_ == end_; }
  std::span<char> bytes() const { return {block_ + begin_, end_ - begin_}; }
  size_t room() const { return kCapacity - end_; }

  bool try_reserve() {
    for (size_t i = 0; !block_ && i < std::size(spares_); ++i) {
      if (spares_[i].load(std::memory_order_relaxed)) block_ = spares_[i].exchange(nullptr);
    }
    if (!block_) block_ = new (std::nothrow) char[kCapacity];
    return block_;
  }
  void reserve() {
    if (!try_reserve()) throw std::bad_alloc();
  }
  // Where room() bytes may be stored, once memory is reserved.
  char* tail() { return block_ + end_; }
  void grow(size_t size) {
    end_ += size;
    if (empty()) clear();
  }
  void consume(size_t size) {
    begin_ += size;
    if (empty()) clear();
  }
  void clear() {
    begin_ = end_ = 0;
    for (size_t i = 0; block_ && i < std::size(spares_); ++i) {
      if (!spares_[i].load(std::memory_order_relaxed)) block_ = spares_[i].exchange(block_);
    }
    delete[] std::exchange(block_, nullptr);
  }

 private:
  static inline std::atomic<char*> spares_[8];

  char* block_ = nullptr;
  size_t begin_ = 0, end_ = 0;
};

}  // namespace commlib
