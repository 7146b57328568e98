#include "device/launch_order.h"

#include <algorithm>
#include <mutex>

namespace commlib {

struct LaunchTicket::Order {
  // Takes out the submissions of one thread that come before `end`.
  void drop(std::thread::id submitter, Submissions::iterator end) {
    for (auto each = submissions.begin(); each != end;) {
      const bool is_dropped = (*each)->submitter_ == submitter;
      if (is_dropped) (*each)->submitter_ = {};
      each = is_dropped ? submissions.erase(each) : std::next(each);
    }
  }

  std::mutex mutex;  // also for the members of its tickets
  uint64_t clock = 0;
  Submissions submissions;  // that are not decided
  Places places;
};

struct LaunchTicket::Orders {
  static Orders& get() {
    static auto& orders = *new Orders;  // calls may outlive the static objects
    return orders;
  }

  std::mutex mutex;
  std::map<int, Order> by_device;
};

LaunchTicket::Order& LaunchTicket::order_of(int device) {
  const std::lock_guard lock(Orders::get().mutex);
  return Orders::get().by_device[device];
}

LaunchTicket::LaunchTicket(int device) : order_(order_of(device)) {}

void LaunchTicket::submit() {
  const std::lock_guard lock(order_.mutex);
  submission_ = order_.submissions.insert(order_.submissions.end(), this);
  submitter_ = std::this_thread::get_id();
}

bool LaunchTicket::are_earlier_decided() const {
  const std::lock_guard lock(order_.mutex);
  return submitter_ == std::thread::id() ||
         std::ranges::find(order_.submissions, submitter_, &LaunchTicket::submitter_) ==
             submission_;
}

void LaunchTicket::pass_earlier() {
  const std::lock_guard lock(order_.mutex);
  if (submitter_ != std::thread::id()) order_.drop(submitter_, submission_);
}

void LaunchTicket::pass_all() {
  const std::lock_guard lock(Orders::get().mutex);
  for (auto& [device, order] : Orders::get().by_device) {
    const std::lock_guard its_lock(order.mutex);
    order.drop(std::this_thread::get_id(), order.submissions.end());
  }
}

uint64_t LaunchTicket::propose(uint64_t id) {
  const std::lock_guard lock(order_.mutex);
  place_ = order_.places.emplace(std::pair(++order_.clock, id), this);
  has_place_ = true;
  return order_.clock;
}

void LaunchTicket::withdraw() {
  const std::lock_guard lock(order_.mutex);
  if (std::exchange(has_place_, false)) order_.places.erase(place_);
}

void LaunchTicket::leave_submissions() {
  if (std::exchange(submitter_, {}) != std::thread::id()) order_.submissions.erase(submission_);
}

void LaunchTicket::decide(uint64_t time) {
  const std::lock_guard lock(order_.mutex);
  auto place = order_.places.extract(place_);
  place.key().first = time;
  place_ = order_.places.insert(std::move(place));
  order_.clock = std::max(order_.clock, time);
  leave_submissions();
}

bool LaunchTicket::follows(const LaunchTicket* other) const {
  const std::lock_guard lock(order_.mutex);
  return place_ == (other ? std::next(other->place_) : order_.places.begin());
}

void LaunchTicket::end() {
  const std::lock_guard lock(order_.mutex);
  leave_submissions();
  if (std::exchange(has_place_, false)) order_.places.erase(place_);
}

}  // namespace commlib
