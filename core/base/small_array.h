#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "base/recycling.h"

namespace commlib {

// An array whose size is set at run time. It allocates only for more than `Inline` items.
template <class T, size_t Inline>
class SmallArray {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  SmallArray() {}
  SmallArray(const SmallArray& other) { *this = other; }
  SmallArray& operator=(const SmallArray& other) {
    if (this == &other) return *this;
    T* items = reset(other.size_);
    // Most hold one item, which was written just now. A wider load would wait for that store.
    if (size_ == 1) {
      *items = other[0];
    } else {
      std::copy_n(other.data(), size_, items);
    }
    return *this;
  }
  ~SmallArray() { clear(); }

  // The items are then uninitialised.
  T* reset(size_t size) {
    clear();
    if (size > Inline) heap_ = static_cast<T*>(allocate_block(size * sizeof(T)));
    size_ = static_cast<uint32_t>(size);
    return data();
  }
  void assign(const T* first, const T* last) { std::copy(first, last, reset(last - first)); }
  void clear() {
    if (size_ > Inline) free_block(heap_, size_ * sizeof(T));
    size_ = 0;
  }

  size_t size() const { return size_; }
  bool empty() const { return !size_; }
  T* data() { return size_ > Inline ? heap_ : reinterpret_cast<T*>(inline_); }
  const T* data() const { return const_cast<SmallArray*>(this)->data(); }
  T& operator[](size_t index) { return data()[index]; }
  const T& operator[](size_t index) const { return data()[index]; }
  const T* begin() const { return data(); }
  const T* end() const { return data() + size_; }

 private:
  union {
    T* heap_ = nullptr;
    unsigned char inline_[std::max(Inline * sizeof(T), sizeof(T*))];
  };
  uint32_t size_ = 0;
};

}  // namespace commlib
