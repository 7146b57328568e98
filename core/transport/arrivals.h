#pragma once

#include <cstdint>
#include <memory>

#include "base/queue.h"
#include "base/recycling.h"
#include "transport/transport.h"

namespace commlib {

// The base of what Arrivals holds.
template <class T>
struct ArrivalLinks : Arrival, Recycled {
  T *next = nullptr, *older = nullptr, *newer = nullptr;
};

// One peer's messages that have no receive yet, by tag, and its envelopes also by their order.
template <class T>
class Arrivals {
 public:
  Arrivals() = default;
  Arrivals(const Arrivals&) = delete;
  ~Arrivals() { by_tag_.clear(std::default_delete<T>()); }

  // The first with that tag, which may be kAnyEnvelope. Null if there is none.
  T* find(uint64_t tag) const { return tag == kAnyEnvelope ? oldest_ : by_tag_.front(tag); }

  // It takes constant time for one that comes after all the others.
  void add(std::unique_ptr<T> owned) {
    by_tag_.push(*owned);
    T& item = *owned.release();
    if (!is_envelope(item.tag)) return;
    for (item.older = newest_; item.older && item.older->order > item.order;) {
      item.newer = std::exchange(item.older, item.older->older);
    }
    (item.older ? item.older->newer : oldest_) = &item;
    (item.newer ? item.newer->older : newest_) = &item;
  }

  std::unique_ptr<T> take(uint64_t tag) {
    std::unique_ptr<T> item(by_tag_.pop(tag));
    if (item && is_envelope(tag)) {
      (item->older ? item->older->newer : oldest_) = item->newer;
      (item->newer ? item->newer->older : newest_) = item->older;
    }
    return item;
  }

 private:
  TaggedQueues<T> by_tag_;
  T *oldest_ = nullptr, *newest_ = nullptr;
};

}  // namespace commlib
