// Whether one copy by the kernel beats two through shared memory depends on the processor, the
// kernel and the hypervisor. So two ranks of each host time both, once, as the job starts.
#pragma once

#include "base/log.h"
#include "collectives/call.h"
#include "collectives/tuning.h"
#include "control/group.h"
#include "kernels/kernels.h"
#include "shm/segment.h"

namespace commlib {

class DirectTrial {
 public:
  // `group` is the whole job, and `segment` is its memory, which no collective has used yet.
  DirectTrial(const Group& group, const Segment& segment, const Notifier& notifier,
              const KernelSet& kernels, const Tuning& tuning, Log log);

  // All ranks of the job call this. Only the first and the last of each host time anything.
  Task run(Call& call);
  // After a barrier that follows run(). It is the same on all ranks of a host.
  bool prefers_direct_reads() const;

 private:
  Task measure(Call& call);
  Task meet(Call& call);
  void leave_core_of_partner() const;

  const Group& group_;
  const Segment& segment_;
  const Notifier& notifier_;
  const KernelSet& kernels_;
  const Tuning& tuning_;
  const Log log_;
  const bool is_first_;
  // The other rank of the trial: its slot, and its rank.
  const int partner_slot_, partner_;
};

}  // namespace commlib
