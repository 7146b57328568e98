// Cross-memory attach: a rank copies straight out of another process of its host. It never writes
// there, so no tensor changes behind its owner's back.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/log.h"

namespace commlib {

// Tells a peer where to find a stretch of memory. Empty where there is nothing to read.
struct CmaRegion {
  uint64_t address = 0;
  int64_t process = 0;
  // A random word of the lender's. It is another in any other process, as one with the same id in
  // another namespace, and it is wiped before lent memory is given back to its owner.
  uint64_t cookie_address = 0, cookie = 0;

  explicit operator bool() const { return address; }
};

// One communicator's side of it.
class CmaAccess {
 public:
  // `least` is the size from which a loan beats two copies.
  CmaAccess(int ranks, size_t least, Log log);
  ~CmaAccess() { revoke(); }

  bool is_worthwhile(size_t bytes) const { return bytes >= least_; }
  // Empty for null.
  CmaRegion expose(const std::byte* data) const;
  // For good. What a peer has yet to finish reading fails there.
  void revoke() { cookie_.store(0); }

  // False if the kernel refuses, or the loan has ended. `to` may then hold anything, and no later
  // read is tried.
  bool read(int owner, const CmaRegion& region, size_t offset, std::byte* to, size_t size);

 private:
  const size_t least_;
  const Log log_;
  const int64_t process_;
  std::atomic<uint64_t> cookie_;
  std::vector<uint64_t> seen_;  // by rank: the seal that was found where its loan said
  bool has_failed_ = false;
};

}  // namespace commlib
