#pragma once

#include <cstdint>
#include <mutex>
#include <utility>

namespace commlib {

// Held across fork(), so that a child finds the data that it guards consistent and unlocked.
std::mutex& fork_mutex();
// Differs between a process and its forked children.
uint32_t fork_generation();

// A descriptor that a forked child closes at once: a copy there would hide this process's death.
class Fd {
 public:
  Fd() = default;
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  // Takes what `make` returns, with no fork in between. Empty, with errno set, if that is negative.
  template <class Make>
  static Fd open(Make make) {
    const std::lock_guard lock(fork_mutex());
    return Fd(make());
  }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  explicit Fd(int fd);
  int fd_ = -1;
};

// An empty file in memory, with no path. Its name shows in /proc.
Fd create_memory_file(const char* name);

}  // namespace commlib
