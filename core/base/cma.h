// Cross-memory attach (CMA): a rank copies straight out of another process on its host, with
// process_vm_readv. It never writes to another process.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/log.h"

namespace commlib {

// Tells a peer where to find a range of memory. Empty where there is nothing to read.
struct CmaRegion {
  uint64_t address = 0;
  int64_t process = 0;
  // A random word in the owner's memory. It tells the owner from a process that has the same id in
  // another namespace, and it is zeroed before the memory is returned to the caller.
  uint64_t cookie_address = 0, cookie = 0;

  explicit operator bool() const { return address; }
};

// False if a seccomp filter ends this process for a read. Containers have filters that do not, so a
// child process tries one.
bool survives_cma();

// Exposes and reads regions for one communicator.
class CmaAccess {
 public:
  // `least` is the size from which one CMA read is faster than two copies. With `checks_seccomp`,
  // the first read fails if it finds a seccomp filter, which might end the process for it.
  CmaAccess(int ranks, size_t least, bool checks_seccomp, Log log);
  ~CmaAccess() { revoke(); }

  bool is_worthwhile(size_t bytes) const { return bytes >= least_; }
  // Only before the communicator's first call.
  void set_least(size_t least) { least_ = least; }
  // Empty for null.
  CmaRegion expose(const std::byte* data) const;
  // Permanent. A peer's unfinished and later reads fail.
  void revoke() { cookie_.store(0); }

  // False if the kernel refuses, or the region was revoked. `to` may then hold anything, and no
  // later read is tried.
  bool read(int owner, const CmaRegion& region, size_t offset, std::byte* to, size_t size);

 private:
  size_t least_;
  bool checks_seccomp_;
  const Log log_;
  const int64_t process_;
  std::atomic<uint64_t> cookie_;
  std::vector<uint64_t> seen_;  // by rank: the last cookie that was verified
  bool has_failed_ = false;
};

}  // namespace commlib
