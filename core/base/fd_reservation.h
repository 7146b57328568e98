#pragma once

#include <sys/resource.h>

#include <atomic>
#include <cstddef>

namespace commlib {

// Counts descriptors that a communicator may come to need against half of the process's limit,
// for as long as it exists. The other half is the program's.
class FdReservation {
 public:
  explicit FdReservation(size_t count) : count_(count), total_(reserved_ += count) {}
  FdReservation(const FdReservation&) = delete;
  ~FdReservation() { reserved_ -= count_; }

  bool is_within_budget() const {
    rlimit limit = {};
    getrlimit(RLIMIT_NOFILE, &limit);
    return total_ <= limit.rlim_cur / 2;
  }

 private:
  static inline std::atomic<size_t> reserved_ = 0;
  const size_t count_, total_;
};

}  // namespace commlib
