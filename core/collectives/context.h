#pragma once

#include <span>

#include "collectives/call.h"
#include "collectives/mapped_tensors.h"
#include "collectives/plan.h"
#include "collectives/topology.h"
#include "collectives/tuning.h"
#include "control/group.h"
#include "kernels/kernels.h"

namespace commlib {

// What the collectives of one communicator share. They run one at a time.
struct Context {
  Context(const Group& group, Topology topology, int streams, const KernelSet& kernels,
          const Tuning& tuning, PeerAccess& access)
      : group(group),
        topology(std::move(topology)),
        streams(streams),
        rank(group.rank),
        size(group.size),
        kernels(kernels),
        tuning(tuning),
        plan(size),
        mapped(access, group, plan, kernels),
        sources(size) {}

  // `last` says that the sources complete the reduction, so that a mean is divided.
  void reduce(const Call& call, std::span<std::byte* const> targets,
              std::span<const std::byte* const> from, size_t bytes, bool last = true,
              ReadHints hints = {}) const {
    kernels.run(call.in.shape().dtype, last || call.op != COMMLIB_MEAN ? call.op : COMMLIB_SUM,
                {targets.data(), static_cast<int>(targets.size()), from.data(),
                 static_cast<int>(from.size()), bytes, size, hints});
  }

  const Group& group;
  const Topology topology;
  int streams;  // that share a large message between hosts
  const int rank, size;
  const KernelSet& kernels;
  const Tuning tuning;
  Plan plan;
  MappedTensors mapped;
  std::vector<const std::byte*> sources;  // one for each rank
  Scratch scratch;
};

// Moves the data of a collective that the ranks agree on, as the context's plan says.
class Backend {
 public:
  virtual ~Backend() = default;
  // Before the agreement on a call that leaves its payload free, and whose input is not offered.
  virtual void prestage(const Call&) {}
  // False passes the call to the next back end. All ranks must decide alike.
  virtual bool accepts(const Call&) const { return true; }
  virtual Task run(Call& call) = 0;
};

}  // namespace commlib
