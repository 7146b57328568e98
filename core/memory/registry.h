// The process's allocations whose pages its peers may map: those of `empty`, and those whose owner
// has promised to say when it frees them. Any thread may call these.
#pragma once

#include "memory/region.h"

namespace commlib {

// Where a peer finds a tensor. Plain data, which is empty if the tensor is not shared.
struct Offer {
  RegionName region;
  int64_t origin = 0;  // of the tensor in the region, before which it may begin
  // Of the tensor's bytes, those on pages that hold nothing else. A peer uses no others.
  Range body;

  explicit operator bool() const { return region.serial; }
  bool operator==(const Offer& other) const {
    return region.serial == other.region.serial && origin == other.origin && body == other.body;
  }
};

// One call's use of a shared tensor.
struct Lease {
  Offer offer;
  std::shared_ptr<Region> region;
};

namespace registry {

// Zeroed pages, which are shared from the start if `shares` and the kernel allow.
void* allocate(size_t size, bool shares);
void add(void* allocation, size_t size);
// See Region::restore. It frees what `allocate` gave, and ignores an unknown address.
bool remove(void* allocation, bool keeps_values);

// For a call that has these bytes to itself. It may promote them. Empty unless they are shared.
Lease lease(std::byte* data, size_t size, const Log& log);
// See Region::detach.
void detach(const Lease& lease);

size_t promoted_bytes();

}  // namespace registry
}  // namespace commlib
