#pragma once

#include "collectives/context.h"
#include "shm/direct.h"
#include "shm/exchange.h"

namespace commlib {

// Whole collectives through the ShmExchange, for ranks that all share one host.
class ShmBackend final : public Backend {
 public:
  ShmBackend(Context& context, ShmExchange& exchange, CmaAccess& cma, bool oversubscribed);

  void prestage(const Call& call) override;
  bool accepts(const Call& call) const override { return !is_scan(call.kind); }
  Task run(Call& call) override;

 private:
  void stage(const View& in, Part piece, std::byte* cell) const;
  void unstage(std::byte* cell, const View& out, Part piece, bool only_reader) const;
  void stage_for_owners(const Call& call, size_t at, size_t cell, auto part_of);
  // Whether another rank reads this one's input, in a gather.
  bool is_wanted(const Call& call) const;
  // The longest part that neither its sender nor its receiver has mapped, or more.
  size_t longest_staged(const Call& call) const;
  bool any_failed() const;
  Task run_mapped(Call& call);
  Task run_direct(Call& call);
  Task run_staged(Call& call);
  Task reduce(Call& call);
  void reduce_piece(const Call& call, Part piece, size_t offset);
  Task gather(Call& call, size_t longest);
  Task scatter(Call& call, size_t longest);

  Context& context_;
  MappedTensors& mapped_;
  ShmExchange& exchange_;
  DirectReads direct_;
  const int rank_, size_;
  const size_t step_bytes_;
  const size_t cell_;  // a rank's share of a step
  // The same two where nothing is reduced.
  const size_t moved_step_, moved_cell_;
  std::vector<std::byte*> targets_;
  std::vector<const std::byte*> taken_;
};

}  // namespace commlib
