#pragma once

#include <map>
#include <memory>

#include "base/log.h"
#include "memory/arena.h"
#include "memory/range_set.h"

namespace commlib {

// A Region, as its owner describes it to the other processes of the host.
struct RegionName {
  uint64_t serial = 0;  // among the owner's regions; zero for none
  ArenaName arena;
  uint64_t offset = 0, size = 0;  // in the arena
};

// The whole pages of one allocation. Any of them may have been moved into the arena, where peers
// can map them. Ranges count from its first page. The registry's mutex guards all regions.
class Region {
 public:
  // Pages are promoted in the call that uses them for this time. The calls before it have then lost
  // about as much by staging as the promotion costs.
  static constexpr size_t kUsesBeforePromotion = 32;
  // So that one call does not keep its peers waiting for long.
  static constexpr size_t kMostPromotedAtOnce = 64 << 20;
  // These hold for a process. A fork copies all the bytes, and each range is a mapping.
  static constexpr size_t kMostPromotedBytes = size_t{4} << 30, kMostPromotedRanges = 4096;

  // Of memory that another allocator owns.
  Region(std::byte* allocation, size_t size);
  // Of zeroed memory that this one owns. It counts towards no cap.
  explicit Region(Mapping memory);

  static size_t promoted_bytes();

  std::byte* start() const { return start_; }
  size_t size() const { return size_; }
  const RegionName& name() const { return name_; }
  bool is_shared(Range pages) const { return !is_retired_ && shared_.contains(pages); }

  // For memory that this one owns and that nothing has used yet.
  void share_all();
  // Notes a call that has `pages` to itself, and promotes them once that pays. `is_alone` says that
  // no other call is using the region's shared pages.
  void use(Range pages, bool is_alone, const Log& log);
  // Moves `pages` out of the reach of a peer that may still write to them.
  void detach(Range pages);
  // Gives the allocator ordinary pages back, with their values or with zeros. False if the kernel
  // refuses, and the allocation must then be kept.
  bool restore(bool keeps_values);

  // A forked child gets a private copy of the shared pages. The parent makes it beforehand, and may
  // keep it: a data loader forks several workers in a row, which then share one copy.
  void copy_for_child();
  void drop_copy() { copy_ = {}; }
  void switch_to_copy();

 private:
  const char* promote(Range pages, bool is_alone, const Log& log);
  bool share(Range pages, bool keeps_values);
  void make_private(Range pages);
  void update_shared(auto change);

  Mapping owned_;
  std::byte* const start_;
  const size_t size_;
  std::shared_ptr<Arena> arena_;
  RegionName name_;
  RangeSet shared_;
  Range replaced_;  // holds every page that has ever been shared
  // A rank that was dropped may write to its part of the arena, so no new call may use that.
  bool is_retired_ = false;
  size_t calls_ = 0, refusals_ = 0;
  std::map<size_t, size_t> used_bytes_;  // by where a call's pages begin
  Mapping copy_;
};

}  // namespace commlib
