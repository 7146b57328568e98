#include "base/fd.h"

#include <linux/memfd.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <vector>

namespace commlib {
namespace {

uint32_t generation = 0;

// Never destroyed: the core's threads may outlive static destructors.
std::vector<bool>& is_open() {
  static auto* table = new std::vector<bool>;
  return *table;
}

void after_fork_in_child() {
  for (size_t fd = 0; fd < is_open().size(); ++fd) {
    if (is_open()[fd]) ::close(static_cast<int>(fd));
    is_open()[fd] = false;
  }
  ++generation;
  fork_mutex().unlock();
}

[[maybe_unused]] const int installed =
    pthread_atfork([] { fork_mutex().lock(); }, [] { fork_mutex().unlock(); }, after_fork_in_child);

}  // namespace

std::mutex& fork_mutex() {
  static std::mutex mutex;
  return mutex;
}

uint32_t fork_generation() { return generation; }

Fd::Fd(int fd) : fd_(fd) {
  if (fd < 0) return;
  if (is_open().size() <= static_cast<size_t>(fd)) is_open().resize(fd + 1);
  is_open()[fd] = true;
}

Fd::~Fd() {
  if (fd_ < 0) return;
  const std::lock_guard lock(fork_mutex());
  is_open()[fd_] = false;
  ::close(fd_);
}

Fd create_memory_file(const char* name) {
  // By its number, because the oldest C library that we support has no wrapper.
  return Fd::open([&] { return int(syscall(SYS_memfd_create, name, MFD_CLOEXEC)); });
}

}  // namespace commlib
