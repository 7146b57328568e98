#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "base/fd.h"
#include "memory/pages.h"

namespace commlib {

// What another process of the host needs to open an Arena.
struct ArenaName {
  int32_t process = 0, descriptor = 0;
  // These tell it from a file of a process that has the same id in another namespace.
  uint64_t device = 0, inode = 0;

  // Empty if the kernel refuses, or the name now means another file.
  Fd open() const;
};

// The one sparse file that holds all of a process's shared tensors. No offset is used twice, so a
// peer's old mapping never reaches a new tensor, and it holds no memory once its part is freed.
class Arena {
 public:
  // Null if the kernel refuses.
  static std::shared_ptr<Arena> create();

  const ArenaName& name() const { return name_; }

  // A new part of the file for the pages at `address`.
  std::optional<uint64_t> reserve(const std::byte* address, size_t size);
  // Replaces the pages at `address` with those at `offset`, which get their values or stay zeros.
  // Nothing may write to them meanwhile. If it fails, they are as they were.
  bool share(std::byte* address, size_t size, uint64_t offset, bool keeps_values);
  // Undoes that, while other threads may go on using the pages. Peers still see the old values.
  void make_private(std::byte* address, size_t size, uint64_t offset);
  void free(uint64_t offset, size_t size);

 private:
  void use_huge_pages(std::byte* mapped, size_t size, uint64_t offset);
  bool write(const std::byte* from, size_t size, uint64_t offset);

  Fd file_;
  ArenaName name_;
  uint64_t end_ = 0;
};

}  // namespace commlib
