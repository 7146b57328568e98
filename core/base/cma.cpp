#include "base/cma.h"

#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <csignal>
#include <utility>

#include "base/host.h"
#include "base/random.h"

namespace commlib {
namespace {

// The kernel copies in order, so a matching cookie shows that the region was valid during the read.
bool read_and_check(const CmaRegion& region, size_t offset, std::byte* to, size_t size) {
  uint64_t cookie = 0;
  const iovec here[] = {{to, size}, {&cookie, sizeof cookie}};
  const iovec there[] = {{reinterpret_cast<void*>(region.address + offset), size},
                         {reinterpret_cast<void*>(region.cookie_address), sizeof cookie}};
  const ssize_t got = process_vm_readv(static_cast<pid_t>(region.process), here, 2, there, 2, 0);
  return got == static_cast<ssize_t>(size + sizeof cookie) && cookie == region.cookie;
}

}  // namespace

bool survives_cma() {
  if (!has_seccomp_filter()) return true;
  // Unlike fork(), this runs none of the program's handlers, and the child's end sends no signal.
  const auto child = static_cast<pid_t>(syscall(SYS_clone, 0, 0, 0, 0, 0));
  if (child == 0) {
    prctl(PR_SET_DUMPABLE, 0);
    signal(SIGSYS, SIG_DFL);
    process_vm_readv(getpid(), nullptr, 0, nullptr, 0, 0);
    syscall(SYS_exit, 0);
  }
  int status = -1;
  while (child > 0 && waitpid(child, &status, __WALL) < 0 && errno == EINTR) continue;
  return status == 0;
}

CmaAccess::CmaAccess(int ranks, size_t least, bool checks_seccomp, Log log)
    : least_(least),
      checks_seccomp_(checks_seccomp),
      log_(log),
      process_(getpid()),
      cookie_(std::bit_cast<std::array<uint64_t, 2>>(random_nonce())[0] | 1),
      seen_(ranks) {}

CmaRegion CmaAccess::expose(const std::byte* data) const {
  if (!data) return {};
  return {reinterpret_cast<uint64_t>(data), process_, reinterpret_cast<uint64_t>(&cookie_),
          cookie_.load()};
}

bool CmaAccess::read(int owner, const CmaRegion& region, size_t offset, std::byte* to,
                     size_t size) {
  if (has_failed_) return false;
  // Check the cookie alone first, so that an unrelated process's memory is never copied into a
  // tensor.
  has_failed_ = !region.cookie || (std::exchange(checks_seccomp_, false) && has_seccomp_filter()) ||
                (seen_[owner] != region.cookie && !read_and_check(region, 0, to, 0)) ||
                !read_and_check(region, offset, to, size);
  seen_[owner] = region.cookie;
  if (has_failed_) log_.info("cannot read the memory of rank ", owner, ", so data will be staged");
  return !has_failed_;
}

}  // namespace commlib
