// First in, first out, linked through the items' own `next`. Neither queue owns its items.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace commlib {

template <class T>
class Queue {
 public:
  bool empty() const { return !head_; }
  T* front() const { return head_; }
  // `next` may belong to a base of T.
  static T* after(const T& item) { return static_cast<T*>(item.next); }
  void clear() { head_ = tail_ = nullptr; }

  void push(T& item) {
    item.next = nullptr;
    if (tail_) {
      tail_->next = &item;
    } else {
      head_ = &item;
    }
    tail_ = &item;
  }

  // Null if it is empty.
  T* pop() {
    T* item = head_;
    if (item && !(head_ = after(*item))) tail_ = nullptr;
    return item;
  }

  // Returns whether it was there. It takes time in proportion to the length.
  bool remove(T& item) {
    bool found = false;
    for (Queue all = std::exchange(*this, {}); T* each = all.pop();) {
      found |= each == &item;
      if (each != &item) push(*each);
    }
    return found;
  }

 private:
  T* head_ = nullptr;
  T* tail_ = nullptr;
};

// A queue for each value of the items' `tag`, which must not change while they are in it. Every
// member but remove() takes constant time on average.
//
// It is a hash table with linear probing. A slot points to the last item of a circular list.
template <class T>
class TaggedQueues {
 public:
  bool empty() const { return !tags_; }
  // Null if no item has that tag.
  T* front(uint64_t tag) const {
    T* last = tags_ ? slots_[find(tag)] : nullptr;
    return last ? last->next : nullptr;
  }

  void push(T& item) {
    if (2 * tags_ >= slots_.size()) resize(tags_ ? 4 * tags_ : kLeastSlots);
    T*& last = slots_[find(item.tag)];
    tags_ += !last;
    item.next = last ? std::exchange(last->next, &item) : &item;
    last = &item;
  }

  T* pop(uint64_t tag) {
    if (!tags_) return nullptr;
    const size_t slot = find(tag);
    T* last = slots_[slot];
    if (!last) return nullptr;
    T* first = last->next;
    if (first == last) {
      vacate(slot);
    } else {
      last->next = first->next;
    }
    return first;
  }

  // Returns whether it was there. It takes time in proportion to its place in its queue.
  bool remove(T& item) {
    if (front(item.tag) == &item) return pop(item.tag);
    if (!front(item.tag)) return false;
    T*& last = slots_[find(item.tag)];
    T* before = last->next;
    while (before != last && before->next != &item) before = before->next;
    if (before == last) return false;
    before->next = item.next;
    if (last == &item) last = before;
    return true;
  }

  // Passes each item to `take`, which may destroy it.
  template <class Take>
  void clear(Take take) {
    tags_ = 0;
    for (T* last : std::exchange(slots_, {})) {
      for (T* item = last ? std::exchange(last->next, nullptr) : nullptr; item;) {
        take(std::exchange(item, item->next));
      }
    }
  }

 private:
  static constexpr size_t kLeastSlots = 16, kMostKeptSlots = 1024;

  // Multiplying twice spreads tags of any stride evenly.
  size_t home_of(uint64_t tag) const {
    constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
    tag *= kOdd;
    return (tag ^ tag >> 32) * kOdd >> shift_;
  }
  size_t wrap(size_t slot) const { return slot & (slots_.size() - 1); }

  // The tag's slot, or the free one that it would take.
  size_t find(uint64_t tag) const {
    size_t slot = home_of(tag);
    while (slots_[slot] && slots_[slot]->tag != tag) slot = wrap(slot + 1);
    return slot;
  }

  // Moves back those of the following tags that a search would no longer reach.
  void vacate(size_t hole) {
    for (size_t slot = wrap(hole + 1); slots_[slot]; slot = wrap(slot + 1)) {
      if (wrap(slot - home_of(slots_[slot]->tag)) < wrap(slot - hole)) continue;
      slots_[hole] = slots_[slot];
      hole = slot;
    }
    slots_[hole] = nullptr;
    if (!--tags_ && slots_.size() > kMostKeptSlots) slots_ = std::vector<T*>();
  }

  // `count` is a power of two.
  [[gnu::noinline]] void resize(size_t count) {
    const std::vector<T*> old = std::exchange(slots_, std::vector<T*>(count));
    shift_ = 64 - std::countr_zero(count);
    for (T* last : old) {
      if (last) slots_[find(last->tag)] = last;
    }
  }

  std::vector<T*> slots_;
  size_t tags_ = 0;
  int shift_ = 0;
};

}  // namespace commlib
