#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "base/view.h"
#include "memory/peer_mappings.h"

namespace commlib {

// What a rank says about its tensors, in memory that all ranks of its host share. It starts as all
// zeros. Only the edges have other writers.
struct AccessSlot {
  // Room for a tensor's bytes before its first whole page, or after its last.
  static constexpr size_t kLargestPage = 64 << 10, kEdge = kLargestPage + 128;

  alignas(128) std::atomic<bool> is_writing;  // to a peer's tensor
  std::atomic<uint64_t> pieces;  // that it has finished, which a waiting peer counts as progress
  // Permanent: a call has failed, and its tensors are the caller's again.
  alignas(128) std::atomic<bool> is_revoked;
  // The rest is for the collective under way.
  int64_t input_in_output;  // where a gather in place has its input; negative if it is elsewhere
  Offer input, output;
  alignas(128) std::byte input_edges[2 * kEdge];
  alignas(128) std::byte output_edges[2 * kEdge];
};

// Lets the ranks of one communicator and host read and write each other's shared tensors, and ends
// that safely after a failure. Only the driver uses it.
class PeerAccess {
 public:
  // A call's tensor, for as long as peers may use it. They write even to an input, though only
  // the values that it has (KernelSet::take). If it is destroyed without end(), the call
  // has failed: no peer then accepts what it read, or changes the tensor any more.
  class Grant {
   public:
    explicit Grant(PeerAccess& access) : access_(access) {}
    Grant(const Grant&) = delete;
    ~Grant() { revoke(); }

    // Returns whether the tensor is shared. It counts as a use, and so may promote it.
    bool begin(const View& view);
    // For the same tensor as `other`.
    void begin_like(const Grant& other) { lease_ = other.lease_; }
    void end() { lease_ = {}; }
    void revoke();
    const Offer& offer() const { return lease_.offer; }

   private:
    PeerAccess& access_;
    Lease lease_;
  };

  // A peer's tensor in this process. Only the offered body of `data` may be used.
  struct Mapped {
    std::byte* data = nullptr;
    std::shared_ptr<const PeerMappings::Entry> entry;
  };

  PeerAccess(int rank, int ranks, bool is_enabled, Log log)
      : rank_(rank),
        is_enabled_(is_enabled && page_size() <= AccessSlot::kLargestPage),
        log_(log),
        slots_(ranks) {}

  // The bytes that this process has read or written in its peers' tensors.
  static inline std::atomic<uint64_t> total_bytes = 0;
  static void count(size_t bytes) { total_bytes.fetch_add(bytes, std::memory_order_relaxed); }

  // For each rank that shares memory with this one, itself too.
  void attach(int rank, AccessSlot& slot);
  // Lets go of the peers' memory.
  void unmap() { mappings_.clear(); }

  // The other ranks that share memory with this one.
  std::span<const int> peers() const { return peers_; }
  bool is_peer(int rank) const { return rank != rank_ && slots_[rank]; }
  AccessSlot& slot(int rank) const { return *slots_[rank]; }
  const Log& log() const { return log_; }

  // Empty if this rank will not or cannot.
  Mapped map(int rank, const Offer& offer);

  // Runs `body`, which takes about a millisecond at most, unless one of `owners` has revoked its
  // tensors. Either this rank sees that, or the owner sees it writing.
  void write_to(std::span<const int> owners, auto body) {
    slot(rank_).is_writing.store(true);
    if (!any_revoked(owners)) body();
    slot(rank_).is_writing.store(false, std::memory_order_release);
    count_piece();
  }
  // Whether all that this rank has read from and written to `owners` so far is valid.
  bool is_valid(std::span<const int> owners) {
    slot(rank_).is_writing.store(false);  // orders those reads before these
    if (any_revoked(owners)) return false;
    count_piece();
    return true;
  }
  // Grows while any peer works on a call with shared tensors.
  uint64_t progress_of_peers() const;

 private:
  bool any_revoked(std::span<const int> owners) const {
    return std::ranges::any_of(owners, [&](int r) { return slot(r).is_revoked.load(); });
  }
  bool has_stuck_writer();
  void count_piece() { slot(rank_).pieces.store(++pieces_, std::memory_order_relaxed); }

  const int rank_;
  const bool is_enabled_;
  const Log log_;
  std::vector<AccessSlot*> slots_;  // by rank
  std::vector<int> peers_;
  PeerMappings mappings_;
  uint64_t pieces_ = 0;
  bool has_failed_ = false, has_waited_ = false;
};

}  // namespace commlib
