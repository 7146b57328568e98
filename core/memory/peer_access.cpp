#include "memory/peer_access.h"

#include <poll.h>

namespace commlib {

bool PeerAccess::Grant::begin(const View& view) {
  if (!access_.is_enabled_ || access_.has_failed_ || !view.dense()) return false;
  lease_ = registry::lease(view.dense(), view.bytes(), access_.log_);
  return static_cast<bool>(lease_.offer);
}

// No peer begins another piece. One that is inside a piece may be frozen there, and finish it at
// any time, so the tensor then moves to pages that no other process maps.
void PeerAccess::Grant::revoke() {
  if (!lease_.offer) return;
  access_.slot(access_.rank_).is_revoked.store(true);
  if (access_.has_stuck_writer()) registry::detach(lease_);
  end();
}

// A peer that runs is through its piece in a moment, which spares the copy of the whole tensor.
bool PeerAccess::has_stuck_writer() {
  const auto any_writing = [&] {
    return std::ranges::any_of(peers_, [&](int r) { return slot(r).is_writing.load(); });
  };
  for (int left_ms = std::exchange(has_waited_, true) ? 0 : 5; any_writing(); --left_ms) {
    if (!left_ms) return true;
    poll(nullptr, 0, 1);
  }
  return false;
}

uint64_t PeerAccess::progress_of_peers() const {
  uint64_t pieces = 0;
  for (const int r : peers_) pieces += slot(r).pieces.load(std::memory_order_relaxed);
  return pieces;
}

void PeerAccess::attach(int rank, AccessSlot& slot) {
  slots_[rank] = &slot;
  if (rank != rank_) peers_.push_back(rank);
}

PeerAccess::Mapped PeerAccess::map(int rank, const Offer& offer) {
  if (has_failed_) return {};
  auto entry = is_enabled_ ? mappings_.find(rank, offer, log_) : nullptr;
  if (!entry) {
    has_failed_ = true;
    if (is_enabled_) log_.info("cannot map the memory of rank ", rank, ", so data will be staged");
    return {};
  }
  return {entry->mapping.get() + offer.origin, std::move(entry)};
}

}  // namespace commlib
