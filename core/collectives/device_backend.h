#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "base/log.h"
#include "collectives/exchange.h"
#include "collectives/plan.h"
#include "control/group.h"
#include "device/comm.h"

namespace commlib {

// Runs one communicator's calls on its ranks' devices, after the ranks have agreed on the host.
//
// A task here sets its call's `launched` once all is queued on the device, and goes on until the
// device has finished, so that a rank failure can still abort it.
class DeviceBackend {
 public:
  // A collective waits `order_limit` for the earlier ones of its thread.
  DeviceBackend(const JobInfo& job, const Group& group, Seconds timeout, Seconds order_limit,
                Log log)
      : job_(job), group_(group), timeout_(timeout), order_limit_(order_limit), log_(log) {}

  // Any thread: gives the call its `device`. Throws what is wrong with that one.
  void attach(Call& call, int device, void* stream);
  // On the caller's thread, after that: notes its place among the caller's calls.
  void note_submission(Call& call);
  // Any thread. See commlib_start_batch.
  void set_batching(bool on);
  // For a rank that has no tensor to name one.
  int usual_device() const;
  // Waits until the host may copy the call's tensors.
  static Task ready(Call& call);

  // NCCL has neither a scan nor bitwise reductions.
  static bool accepts(const Call& call) {
    return !call.options.is_private && !is_scan(call.kind) && !is_bitwise(call.op);
  }
  // Collective, and does something only the first time: creates the device communicator, unless two
  // ranks share a device or have no network in common. It overwrites the exchange's records.
  Task init_comm(Call& call, Exchange& exchange);
  bool has_comm() const { return comm_.has_value(); }
  // This also overwrites the exchange's records.
  Task run(Call& call, const Plan& plan, Exchange& exchange);

  // Whether NCCL has the same network here and at `peer`, or needs none.
  bool shares_network_with(int peer) const;
  // For messages. Once this holds on one rank, all have the device communicator.
  bool has_launched_collective() const { return has_launched_collective_; }
  DeviceComm& comm() { return comm_.value(); }
  // Without it, two ranks can create a device communicator of their own, in which the lower has
  // rank 0.
  DeviceComm& pair_with(int peer, const commlib_device_comm_id& id, const DeviceWork& work);
  // Waits until `condition` holds, which depends on the device's other calls.
  template <class Condition>
  static Task await_order(Call& call, Condition condition) {
    call.awaited = -1;
    call.polls_device = call.awaits_order = true;
    co_await call.fiber.until(condition);
    call.polls_device = call.awaits_order = false;
  }
  // Follow it with `finish` for each command's call.
  void start(DeviceComm& comm, std::span<const commlib_command> commands);
  Task finish(Call& call, DeviceComm& comm);

  // Aborts the device communicators if any call is under way.
  void abandon();
  // `is_needed` tells whether a peer may have yet to receive what this rank's device has sent.
  void close(const std::function<bool()>& is_needed);

 private:
  Task agree_on_order(Call& call, Exchange& exchange);
  Task await_earlier(Call& call);
  bool has_one_network() const;
  commlib_device_route route(bool between_hosts) const;
  void abort_comms(Seconds limit);

  const JobInfo& job_;
  const Group& group_;
  const Seconds timeout_, order_limit_;
  const Log log_;
  std::atomic<int> device_ = -1;
  std::mutex batching_;
  std::optional<Batch> batch_;
  bool initialized_ = false, has_launched_collective_ = false;
  std::optional<DeviceComm> comm_;
  std::map<int, DeviceComm> pairs_;  // by peer
  size_t under_way_ = 0;
  Seconds last_finished_ = -kForever;
};

}  // namespace commlib
