#pragma once

#include <map>
#include <memory>
#include <utility>

#include "base/log.h"
#include "memory/registry.h"

namespace commlib {

// One communicator's mappings of its peers' regions. Each is made at its first use, and kept.
class PeerMappings {
 public:
  // For a process. The kernel allows 65,530 mappings of all kinds, by default.
  static constexpr size_t kMost = 16384;

  // A region, which stays mapped for as long as this is held.
  struct Entry {
    Entry(Mapping mapping, size_t used_page);
    ~Entry();

    const Mapping mapping;
    const size_t used_page;  // the offset of one that was shared when the entry was made
  };

  // Null if the kernel refuses.
  std::shared_ptr<const Entry> find(int rank, const Offer& offer, const Log& log);
  void clear() { entries_.clear(); }

 private:
  std::shared_ptr<const Entry> map(const Offer& offer);
  void drop_freed();

  std::map<std::pair<int, uint64_t>, std::shared_ptr<const Entry>> entries_;  // by rank and serial
  // Of the entries that the last drop_freed() kept, and of those that were made since.
  size_t kept_weight_ = 0, new_weight_ = 0;
};

}  // namespace commlib
