#include "memory/peer_mappings.h"

#include <sys/mman.h>

#include <atomic>

namespace commlib {
namespace {

std::atomic<size_t> entry_count = 0;

// An entry takes address space, and one of the process's mappings.
size_t weight_of(size_t size) { return size + (1 << 20); }

}  // namespace

PeerMappings::Entry::Entry(Mapping mapping, size_t used_page)
    : mapping(std::move(mapping)), used_page(used_page) {
  ++entry_count;
}

PeerMappings::Entry::~Entry() { --entry_count; }

std::shared_ptr<const PeerMappings::Entry> PeerMappings::find(int rank, const Offer& offer,
                                                              const Log& log) {
  const std::pair key(rank, offer.region.serial);
  if (const auto found = entries_.find(key); found != entries_.end()) return found->second;
  if ((new_weight_ += weight_of(offer.region.size)) >= kept_weight_) drop_freed();
  auto entry = map(offer);
  if (!entry && !entries_.empty()) {
    clear();
    entry = map(offer);
  }
  if (!entry) return nullptr;
  log.debug("mapped ", offer.region.size, " bytes of rank ", rank);
  return entries_[key] = entry;
}

std::shared_ptr<const PeerMappings::Entry> PeerMappings::map(const Offer& offer) {
  if (entry_count >= kMost) return nullptr;
  const RegionName& region = offer.region;
  const Fd arena = region.arena.open();
  Mapping mapping = arena ? map_file(arena.get(), region.offset, region.size) : Mapping();
  if (!mapping) return nullptr;
  // A child would keep the peer's memory alive, and a core dump would fill in its holes.
  madvise(mapping.get(), region.size, MADV_DONTFORK);
  madvise(mapping.get(), region.size, MADV_DONTDUMP);
  const size_t page = round_down(offer.origin + offer.body.begin, page_size());
  return std::make_shared<Entry>(std::move(mapping), page);
}

// The owner frees a region's pages without telling anyone. One that is only swapped out or has
// never been written is mapped again at its next use.
void PeerMappings::drop_freed() {
  kept_weight_ = new_weight_ = 0;
  std::erase_if(entries_, [&](const auto& item) {
    const Entry& entry = *item.second;
    unsigned char is_resident = 0;
    mincore(entry.mapping.get() + entry.used_page, 1, &is_resident);
    if (is_resident & 1) kept_weight_ += weight_of(entry.mapping.get_deleter().size);
    return !(is_resident & 1);
  });
}

}  // namespace commlib
