#include "device/launch_order.h"

#include <algorithm>
#include <mutex>

namespace commlib {

struct LaunchTurn::Order {
  std::mutex mutex;  // also for the members of its turns
  uint64_t clock = 0;
  Submissions submissions;
  Places places;
};

LaunchTurn::Order& LaunchTurn::order_of(int device) {
  static std::mutex mutex;
  static auto& all = *new std::map<int, Order>;  // calls may outlive the static objects
  const std::lock_guard lock(mutex);
  return all[device];
}

LaunchTurn::LaunchTurn(int device) : order_(order_of(device)) {}

void LaunchTurn::submit() {
  const std::lock_guard lock(order_.mutex);
  submission_ = order_.submissions.insert(order_.submissions.end(), this);
  submitter_ = std::this_thread::get_id();
}

LaunchTurn::Stage LaunchTurn::stage_of_earlier() const {
  const std::lock_guard lock(order_.mutex);
  Stage least = kOver;
  for (const LaunchTurn* other : order_.submissions) {
    if (other == this || least == kSubmitted) break;
    if (other->submitter_ == submitter_) least = std::min(least, other->stage_);
  }
  return least;
}

uint64_t LaunchTurn::propose(uint64_t id) {
  const std::lock_guard lock(order_.mutex);
  place_ = order_.places.emplace(std::pair(++order_.clock, id), this);
  stage_ = kProposed;
  return order_.clock;
}

void LaunchTurn::decide(uint64_t time) {
  const std::lock_guard lock(order_.mutex);
  auto place = order_.places.extract(place_);
  place.key().first = time;
  place_ = order_.places.insert(std::move(place));
  order_.clock = std::max(order_.clock, time);
  stage_ = kDecided;
}

bool LaunchTurn::follows(const LaunchTurn* other) const {
  const std::lock_guard lock(order_.mutex);
  return place_ == (other ? std::next(other->place_) : order_.places.begin());
}

void LaunchTurn::end() {
  const std::lock_guard lock(order_.mutex);
  const Stage stage = std::exchange(stage_, kOver);
  if (stage == kOver) return;
  if (submitter_ != std::thread::id()) order_.submissions.erase(submission_);
  if (stage != kSubmitted) order_.places.erase(place_);
}

}  // namespace commlib
