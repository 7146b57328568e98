#include "shm/direct_trial.h"

#include <algorithm>
#include <cmath>

#include "base/clock.h"
#include "base/error.h"
#include "base/host.h"
#include "memory/pages.h"

namespace commlib {
namespace {

// All of the trial's buffers together fit a second-level cache, as the pieces of a real call do.
constexpr size_t kBytes = 128 << 10;
// The first round takes the page faults, and is not counted.
constexpr int kRounds = 4;
// Direct reads cost a call one more step, which the trial leaves out.
constexpr double kLeastGain = 1.05;

Seconds time_of(auto work) {
  const Seconds start = now();
  work();
  return now() - start;
}

}  // namespace

DirectTrial::DirectTrial(const Group& group, const Segment& segment, const Notifier& notifier,
                         const KernelSet& kernels, const Tuning& tuning, Log log)
    : group_(group),
      segment_(segment),
      notifier_(notifier),
      kernels_(kernels),
      tuning_(tuning),
      log_(log),
      is_first_(group.local_rank() == 0),
      partner_slot_(is_first_ ? group.local_size - 1 : 0),
      partner_(static_cast<int>(std::ranges::find(group.local_ranks, partner_slot_) -
                                group.local_ranks.begin())) {}

Task DirectTrial::run(Call& call) {
  const int slots = group_.slot_count();
  if (slots == 1) return {};
  if (tuning_.shm_direct) {
    if (!is_first_) return {};
    log_.info("direct reads are ", tuning_.shm_direct < thresholds::kNever ? "on" : "off",
              ": the threshold shm_direct is ", tuning_.shm_direct);
    return {};
  }
  if (!survives_cma()) {
    log_.info("direct reads are off: a seccomp filter ends a process that tries one");
    segment_.slot(group_.local_rank()).trial.was_refused = true;
  }
  return is_first_ || group_.local_rank() == slots - 1 ? measure(call) : Task();
}

bool DirectTrial::prefers_direct_reads() const {
  for (int slot = 0; slot < group_.slot_count(); ++slot) {
    if (segment_.slot(slot).trial.was_refused) return false;
  }
  return segment_.slot(0).trial.is_direct_faster;
}

Task DirectTrial::meet(Call& call) {
  RankSlot& theirs = segment_.slot(partner_slot_);
  const uint32_t meetings = ++segment_.slot(group_.local_rank()).trial.meetings;
  notifier_.notify(theirs.wake_flag);
  call.awaited = partner_;
  co_await call.fiber.until([&] { return theirs.trial.meetings.load() >= meetings; });
  call.awaited = -1;
}

// The kernel tends to put unbound processes that wake each other on one core, whose cache would
// then hold all that they exchange.
void DirectTrial::leave_core_of_partner() const {
  const int core = segment_.slot(partner_slot_).trial.core;
  if (core < 0 || core >= CPU_SETSIZE || sched_getcpu() != core) return;
  const cpu_set_t usable = usable_cores();
  cpu_set_t others = usable;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) {
    sched_setaffinity(0, sizeof usable, &usable);
  }
}

// In a round each rank writes an input, gets the other's and reads it, in both ways. Only a rank's
// own work is timed, so a busy host lengthens the waits and leaves the figures alone.
Task DirectTrial::measure(Call& call) {
  RankSlot &mine = segment_.slot(group_.local_rank()), &theirs = segment_.slot(partner_slot_);
  const Mapping memory = map_private(4 * kBytes);
  if (!memory) throw_errno("allocate memory to time direct reads");
  std::byte *const staged_in = memory.get(), *const staged_out = staged_in + kBytes;
  std::byte *const direct_in = staged_out + kBytes, *const direct_out = direct_in + kBytes;
  // As a program would: with ordinary stores and loads, which memset might not use.
  const auto use = [&](std::byte* buffer) {
    return time_of([&] { kernels_.copy(buffer, buffer, kBytes); });
  };

  CmaAccess cma(group_.size, kBytes, false, log_);
  mine.trial.region = cma.expose(direct_in);
  mine.trial.core = sched_getcpu();
  Seconds staged = kForever, direct = kForever;
  for (int round = 0; round < kRounds; ++round) {
    Seconds by_staging = use(staged_in);
    const Seconds to_stage =
        time_of([&] { kernels_.copy(mine.buffers[0].payload, staged_in, kBytes); });
    Seconds by_reading = use(direct_in);
    co_await meet(call);
    if (round == 0 && !is_first_) leave_core_of_partner();

    const Seconds to_take =
        time_of([&] { kernels_.take(staged_out, theirs.buffers[0].payload, kBytes); });
    // The two copies add up where both ranks send, and overlap where one does. This is the mean.
    by_staging += (to_stage + to_take + std::max(to_stage, to_take)) / 2 + use(staged_out);
    bool has_read = false;
    by_reading += time_of([&] {
      has_read =
          !mine.trial.was_refused && cma.read(partner_, theirs.trial.region, 0, direct_out, kBytes);
    });
    by_reading += use(direct_out);
    if (!has_read) mine.trial.was_refused = true;
    co_await meet(call);

    if (mine.trial.was_refused || theirs.trial.was_refused) {
      if (is_first_) log_.info("direct reads are off: the kernel refused one");
      co_return;
    }
    if (round == 0) continue;
    staged = std::min(staged, by_staging);
    direct = std::min(direct, by_reading);
  }
  if (!is_first_) co_return;
  mine.trial.is_direct_faster = direct * kLeastGain < staged;
  log_.info("direct reads are ", mine.trial.is_direct_faster ? "on" : "off", ": ", kBytes >> 10,
            " KiB took ", std::round(direct * 1e7) / 10, " us that way, and ",
            std::round(staged * 1e7) / 10, " us staged");
}

}  // namespace commlib
