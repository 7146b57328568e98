#pragma once

#include <atomic>

#include "base/cma.h"
#include "base/notifier.h"
#include "collectives/exchange.h"
#include "collectives/thresholds.h"
#include "memory/peer_access.h"
#include "shm/mapping.h"
#include "transport/ring_link.h"

namespace commlib {

// What one rank publishes in one step. A tiny payload shares the counter's cache line.
struct alignas(128) StepBuffer {
  std::atomic<uint32_t> step;
  uint32_t size : 31;
  uint32_t has_failed : 1;  // to map a peer's tensor
  Signature signature;
  std::byte tiny[32];
  CmaRegion region;
  alignas(128) std::byte payload[thresholds::kShmLongStep];

  std::byte* place_for(size_t bytes) { return bytes <= sizeof tiny ? tiny : payload; }
};

// What a rank publishes in the DirectTrial.
struct TrialSlot {
  std::atomic<uint32_t> meetings;
  std::atomic<bool> was_refused;
  bool is_direct_faster;  // only the first slot's is used
  int core;
  CmaRegion region;
};

// One rank's part of a segment.
struct RankSlot {
  alignas(128) WakeFlag wake_flag;
  AccessSlot access;
  StepBuffer buffers[2];
  TrialSlot trial;
};

// The memory that a communicator's ranks on one host share: a slot for each, and a ring for each
// ordered pair. Pages cost nothing until they are touched. Indices are local ranks.
class Segment {
 public:
  Segment(int ranks, size_t ring_capacity) : ranks_(ranks), ring_capacity_(ring_capacity) {}

  size_t size() const { return ring_offset(ranks_, 0); }
  size_t ring_capacity() const { return ring_capacity_; }
  RankSlot& slot(int rank) const { return reinterpret_cast<RankSlot*>(memory.get())[rank]; }
  Ring& ring(int from, int to) const {
    return *reinterpret_cast<Ring*>(memory.get() + ring_offset(from, to));
  }

  Mapping memory;

 private:
  size_t ring_offset(size_t from, size_t to) const {
    return ranks_ * sizeof(RankSlot) + (from * ranks_ + to) * (sizeof(Ring) + ring_capacity_);
  }

  const int ranks_;
  const size_t ring_capacity_;
};

}  // namespace commlib
