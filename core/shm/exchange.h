#pragma once

#include "collectives/exchange.h"
#include "collectives/tuning.h"
#include "shm/segment.h"

namespace commlib {

// Ranks in lock step over shared memory. In each step every rank fills its buffer, publishes the
// step's number, and waits for all the others. Two buffers alternate, and need no acknowledgement:
// a rank that has published one step has finished reading the step before.
class ShmExchange final : public Exchange {
 public:
  ShmExchange(const Segment& segment, const Notifier& notifier, int rank, int ranks,
              bool oversubscribed, const Tuning& tuning);

  std::byte* prepare(size_t size) override;
  Task run(Call& call, Signature signature) override;
  std::vector<int> absent() const override;

  // This rank's payload for the next step, and a rank's payload from the last.
  std::byte* next() const { return buffer(rank_, step_ + 1).payload; }
  std::byte* from(int rank) const { return buffer(rank, step_).payload; }
  // Likewise. A step that sets none leaves an old one in place.
  CmaRegion& next_region() const { return buffer(rank_, step_ + 1).region; }
  const CmaRegion& region_of(int rank) const { return buffer(rank, step_).region; }

  // Await the result.
  auto step(Call& call) {
    publish(call);
    return call.fiber.until([this, &call] { return all_arrived(call); });
  }
  // The same, and it tells the others whether this rank has failed to map a tensor.
  auto step(Call& call, bool has_failed) {
    buffer(rank_, step_ + 1).has_failed = has_failed;
    return step(call);
  }
  bool has_failed(int rank) const { return buffer(rank, step_).has_failed; }

 private:
  StepBuffer& buffer(int rank, uint32_t step) const {
    return segment_.slot(rank).buffers[step % 2];
  }
  bool has_arrived(int rank) const { return buffer(rank, step_).step.load() == step_; }
  // Returns whether all ranks have arrived, after a brief spin.
  bool publish(Call& call);
  void collect();
  Task collect_when_all_arrive(Call& call);
  bool all_arrived(Call& call) {
    while (arrived_ < ranks_ && (arrived_ == rank_ || has_arrived(arrived_))) ++arrived_;
    call.awaited = arrived_ < ranks_ ? arrived_ : -1;
    return arrived_ == ranks_;
  }

  const Segment& segment_;
  const Notifier& notifier_;
  const int rank_, ranks_, spins_;
  uint32_t step_ = 0;
  int arrived_ = 0;
  // A tiny payload is gathered here and published in one go. A peer is polling the buffer's first
  // line, and would take it away between two writes.
  std::byte tiny_[sizeof(StepBuffer::tiny)] = {};
  size_t size_ = 0;
};

}  // namespace commlib
