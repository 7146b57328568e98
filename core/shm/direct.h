#pragma once

#include "collectives/context.h"
#include "shm/exchange.h"

namespace commlib {

// Large collectives in which each byte has one reader, who takes it straight from the sender's
// tensor. If any rank cannot, all of them fall back to staging permanently.
class DirectReads {
 public:
  DirectReads(Context& context, ShmExchange& exchange, CmaAccess& cma)
      : context_(context), exchange_(exchange), cma_(cma) {}

  // Before the agreement, with the part of the input that is for each rank. Returns whether the
  // call is sure to be one for this class, so that staging would be in vain.
  bool prestage(const Call& call, auto part_for) {
    if (!serves(call)) return false;
    const bool is_large = cma_.is_worthwhile(part_for(0).size);
    offer(is_large && !call.output_spoils_input() ? call.in.dense() : nullptr, part_for);
    return is_large;
  }
  // All ranks decide alike.
  bool accepts(const Call& call) const {
    return serves(call) && cma_.is_worthwhile(context_.plan.longest);
  }
  // Where `done` stays false, as it then does on all ranks, the input is as it was.
  Task run(Call& call, bool& done);

 private:
  bool serves(const Call& call) const;
  // The region has a field of its own, and the payload says where each reader's part begins.
  void offer(const std::byte* input, auto part_for) {
    // A needless write would take the line from the peers, which fetch it with the counter.
    if (input || exchange_.next_region()) exchange_.next_region() = cma_.expose(input);
    auto* offsets = reinterpret_cast<uint64_t*>(exchange_.next());
    for (int r = 0; r < context_.size && input; ++r) offsets[r] = part_for(r).offset;
  }
  uint64_t offset_from(int rank) const {
    return reinterpret_cast<const uint64_t*>(exchange_.from(rank))[context_.rank];
  }
  bool all_have_offered(const Call& call) const;
  // `round` is a range of each rank's part.
  Task move(Call& call, Part round, bool& ok);
  Task reduce(Call& call, Part round, bool& ok);

  Context& context_;
  ShmExchange& exchange_;
  CmaAccess& cma_;
  bool works_ = true;
};

}  // namespace commlib
