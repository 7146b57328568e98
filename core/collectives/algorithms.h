#pragma once

#include <optional>

#include "collectives/context.h"
#include "collectives/halving.h"
#include "collectives/messages.h"
#include "collectives/ring.h"

namespace commlib {

// The back end that works everywhere: each collective, written once over the transport.
// Every pair of ranks receives in the order in which it sends, so all messages are `expected`.
class Algorithms final : public Backend {
 public:
  Algorithms(Context& context, Transport& transport);
  ~Algorithms() override;

  Task run(Call& call) override;

 private:
  Task start(Call& call);
  Task run_algorithm(Call& call);
  Task run_mapped(Call& call);
  Task agree_within_host(Call& call, bool& all_can);
  Task broadcast_within_host(Call& call, Part chunk, int holder, int carrier);
  Task run_and_free_staging(Call& call);
  Task on_grid(Call& call);
  Task broadcast(Call& call);
  Task pass_down(Call& call, Part chunk, int count, int place, bool chain, auto rank_at);
  Task gather(Call& call);
  Task scatter(Call& call);
  Task alltoall(Call& call);

  Task move(Call& call, Flow outgoing, Flow incoming) {
    return transfer(transport_, call, kCollectiveTag | call.route(), outgoing, incoming,
                    context_.scratch);
  }
  // The same, without what MappedTensors::copy() moves.
  Task move_unmapped(Call& call, Flow outgoing, Flow incoming);
  void copy_own(Call& call, Part part, size_t offset);
  int shifted(int distance) const { return (rank_ + size_ + distance) % size_; }

  Context& context_;
  MappedTensors& mapped_;
  Transport& transport_;
  const int rank_, size_;
  const Topology one_host_;
  std::optional<Round> within_host_;
  // These two hold staging memory, and are made when they are needed.
  std::optional<RingAlgorithm> ring_;
  std::optional<HalvingAlgorithm> halving_;
  bool keeps_staging_ = false;  // between calls
};

}  // namespace commlib
