#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/fd_reservation.h"
#include "collectives/agreement.h"
#include "collectives/point_to_point.h"
#include "engine/engine.h"
#include "engine/routes.h"
#include "shm/segment.h"

namespace commlib {

// One group's channels and back ends, put together.
class Communicator final : Executor {
 public:
  // Collective over `group`.
  static std::unique_ptr<Communicator> open(std::shared_ptr<Node> node, Group group,
                                            const Settings& settings);
  ~Communicator() { close(); }

  // Null for COMMLIB_NO_COLOR.
  std::unique_ptr<Communicator> split(int64_t color, int64_t key);
  // Collective over `ranks`, which are distinct and include this one. It is no call of this
  // communicator's, and works even if that is broken.
  std::unique_ptr<Communicator> subgroup(const std::vector<int>& ranks, Naming naming,
                                         const Settings& settings);
  // Closes this one, and returns that of the ranks that are left.
  std::unique_ptr<Communicator> shrink();
  void set_streams(int count);
  // See commlib_confirm_death.
  void confirm_death(int member) const;
  // Throws the operation's error.
  void run(Operation& operation);
  // See Engine.
  Error close();

  Engine& engine() { return *engine_; }
  DeviceBackend& devices() { return devices_; }
  const Group& group() const { return group_; }
  const std::string& job() const { return job_name_; }
  const Settings& settings() const { return settings_; }
  // Whether any rank of the job could map this one's tensors.
  bool can_share_memory() const { return can_share_memory_; }
  // A forked child must not use it, because the child has neither its threads nor its descriptors.
  bool is_inherited() const { return generation_ != fork_generation(); }

 private:
  Communicator(std::shared_ptr<Node> node, Group group, const Settings& settings,
               Sockets parents = Sockets::kNone);

  static bool has_near_members(const JobInfo& job);
  // The group of some of this one's ranks.
  Group derive(const Node& node, Origin::Kind kind, uint64_t id, std::vector<int> ranks,
               Naming naming) const;

  Task start(Operation& operation) override;
  Transport& transport() override { return *transport_; }
  std::vector<int> absent() const override;
  void abandon() override;

  // These two return false if an interrupt cut them short.
  bool release(uint64_t finished, bool broken, MembershipEvent::CloseReason closing);
  bool deliver_sent();

  Task connect(Operation& operation);
  Task choose_sockets(Operation& operation);
  Task choose_direct_reads(Operation& operation);
  Task collective(Operation& operation);
  Task collective_off_fabric(Operation& operation);
  Task conclude_after(Task exchange, Operation& operation);
  Task conclude(Operation& operation);
  Task share_dtype_and_restart(Operation& operation);
  Task conclude_on_device(Operation& operation);
  Task barrier(Call& call);

  std::shared_ptr<Node> node_;
  const std::weak_ptr<Node> weak_node_ = node_;  // for any thread, even after close()
  const Group group_;
  const Settings settings_;
  const std::string job_name_ = job_name(node_->job().id);
  const bool can_share_memory_ = settings_.zero_copy && has_near_members(node_->job());
  const uint32_t generation_ = fork_generation();
  Segment segment_;
  CmaAccess cma_;
  PeerAccess access_;
  std::optional<Notifier> notifier_;
  std::optional<FaultMonitor> monitor_;
  Sockets sockets_;
  std::optional<FdReservation> reservation_;
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<Transport> set_aside_;  // that, while the start-up transport takes its place
  std::optional<Context> context_;
  std::unique_ptr<Exchange> exchange_;
  std::optional<Agreement> agreement_;
  std::vector<std::unique_ptr<Backend>> backends_;  // in the order in which they are asked
  DeviceBackend devices_;
  std::optional<PointToPoint> messages_;
  std::atomic<bool> closing_ = false;  // ends a shrink that another thread is in
  std::atomic<bool> released_ = false;
  std::mutex subgroups_mutex_;
  std::map<uint64_t, uint64_t> subgroups_;  // how many it has made, by a hash of their ranks
  std::optional<Engine> engine_;
};

}  // namespace commlib
