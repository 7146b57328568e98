#pragma once

#include <vector>

#include "collectives/grid.h"
#include "collectives/round.h"

namespace commlib {

// Large reductions and allgathers: each rail is a ring through the hosts. A *wave* takes a piece of
// every cell, one host's row of them in each round:
//
//   reducing    The locals give the row to its carriers, who add it to the sum from the host
//   before. spreading   The carriers pass the row on to the next host, and to the locals.
//
// A few pipelines each work on a wave, a round apart, so that the links are busy while a rank
// computes or copies. All ranks serve the pipelines in one order, which keeps their messages in
// step.
class RingAlgorithm {
 public:
  RingAlgorithm(Context& context, Transport& transport);

  Task run(Call& call, const Topology& topology, Grid grid);

 private:
  struct Pipeline {
    explicit Pipeline(Transport& transport) : round(transport) {}

    Round round;
    size_t at = 0;  // where its wave starts in each cell
    // By carried rail: the piece to pass on next, and the pieces that this round sums.
    std::vector<const std::byte*> held;
    std::vector<std::vector<const std::byte*>> terms;
  };
  class Pass;

  Context& context_;
  std::deque<Pipeline> pipelines_;
};

}  // namespace commlib
