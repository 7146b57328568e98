#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace commlib {

// Uninitialised working memory, aligned to a cache line, that is allocated only once it is needed.
class Scratch {
 public:
  // Growing loses the contents.
  std::byte* reserve(size_t size) {
    if (size > size_) {
      // An aligned allocation of glibc's cannot reuse a freed one of the same size.
      block_.reset(new std::byte[size + kAlignment - 1]);
      size_ = size;
    }
    return block_.get() + -reinterpret_cast<uintptr_t>(block_.get()) % kAlignment;
  }

 private:
  static constexpr size_t kAlignment = 64;
  std::unique_ptr<std::byte[]> block_;
  size_t size_ = 0;
};

}  // namespace commlib
