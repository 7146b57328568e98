// The one table of sizes that choose an algorithm. All are in bytes, and multiples of 64.
// docs/architecture.md says how they were measured, and tuning.h which a job may change.
#pragma once

#include <algorithm>
#include <cstddef>

namespace commlib::thresholds {

// Shared memory: a tensor up to this size is sent inline with the agreement, and all ranks read all
// of it.
inline constexpr size_t kShmInline = 1 << 10;
// The same where a step is expensive, with more ranks than cores. It is for all ranks together.
inline constexpr size_t kShmInlineTotal = 64 << 10;
// What a rank stages in one step. It should fit the second-level cache.
inline constexpr size_t kShmStep = 512 << 10;
// The same where a step is expensive: with many ranks, or more ranks than cores.
inline constexpr size_t kShmLongStep = 1 << 20;
// What a rank stages in one step for each reader, where nothing is reduced. Short steps let a
// reader start early.
inline constexpr size_t kShmPiece = 256 << 10;
// From this size on, a reader takes its part straight from the sender's tensor, where that is
// faster.
inline constexpr size_t kShmDirect = 32 << 10;
inline constexpr size_t kNever = size_t{1} << 40;
// What it reads before it reports back, so that the sender sees progress and does not time out.
inline constexpr size_t kDirectRound = 8 << 20;
// From this size on, peers use a shared tensor directly. Below it, staging its first and last page
// and the step at the end cost more than that saves, in a loop that rewrites the tensor.
inline constexpr size_t kMapped = 128 << 10;
// The same for an allreduce of whole pages, which has neither cost.
inline constexpr size_t kMappedPages = 16 << 10;
// What they copy of each part before they report back, for the same reason as kDirectRound.
inline constexpr size_t kMappedRound = 64 << 20;
// What they copy between two looks at each other's state. It should fit the second-level cache.
inline constexpr size_t kMappedPiece = 256 << 10;
// From this size on, a reduction prefetches shared tensors.
inline constexpr size_t kPrefetched = 2 << 20;
// From this size on, a copy to or from a shared tensor bypasses the cache.
inline constexpr size_t kStreamed = 16 << 20;
// A transport: what is sent inline with the agreement, for all ranks together.
inline constexpr size_t kTransportInlineTotal = 128 << 10;
// The same between hosts, where all of it crosses every host's link.
inline constexpr size_t kNetworkInlineTotal = 32 << 10;
// The size of one message of a large transfer.
inline constexpr size_t kChunk = 512 << 10;
// The same in a ring between hosts of one rank, for each stream. It shrinks as the rails grow in
// number, so that the rounds under way stage at most 12 MiB.
inline constexpr size_t kRingPiece = 384 << 10;
// On one host, for all rails together. On loopback long pieces are the fastest.
inline constexpr size_t kHostRingRound = 2 << 20;
// The most through a plugin on one host, where a round trip is cheap and a cache miss is not.
inline constexpr size_t kHostRingPiece = 128 << 10;
// With less than this for each rank to reduce or contribute, halving takes the place of a ring.
inline constexpr size_t kRingCell = 64 << 10;
// What halving packs at a time. Only a job of over a hundred ranks has more.
inline constexpr size_t kHalvingWave = 8 << 20;
// A broadcast above this size takes a chain, which sends each byte once, and not a tree.
inline constexpr size_t kChainBroadcast = 2 << 20;
// What a scan passes on at a time. Each rank starts this much later than the one before.
inline constexpr size_t kScanPiece = 128 << 10;
// A send up to this size completes without waiting for its receive.
inline constexpr size_t kBufferedSend = 8 << 10;
// Up to this size it saves a round trip by not asking first.
inline constexpr size_t kEagerSend = 32 << 10;

inline constexpr struct {
  const char* name;
  size_t bytes;
} kAll[] = {{"shm_ride", kShmInline},
            {"shm_ride_total", kShmInlineTotal},
            {"shm_step", kShmStep},
            {"shm_piece", kShmPiece},
            {"shm_direct", kShmDirect},
            {"mapped", kMapped},
            {"mapped_pages", kMappedPages},
            {"streamed", kStreamed},
            {"shm_long_step", kShmLongStep},
            {"transport_ride_total", kTransportInlineTotal},
            {"network_ride_total", kNetworkInlineTotal},
            {"chunk", kChunk},
            {"host_ring_round", kHostRingRound},
            {"ring_piece", kRingPiece},
            {"ring_cell", kRingCell},
            {"host_ring_piece", kHostRingPiece},
            {"chain_broadcast", kChainBroadcast},
            {"scan_piece", kScanPiece},
            {"buffered_send", kBufferedSend},
            {"eager_send", kEagerSend}};

// One rank's part of `total`.
constexpr size_t share(size_t total, int ranks) {
  return std::max<size_t>(total / ranks / 64 * 64, 64);
}

}  // namespace commlib::thresholds
