#pragma once

#include <atomic>
#include <map>
#include <vector>

#include "base/notifier.h"
#include "collectives/call.h"
#include "control/group.h"
#include "control/node.h"
#include "engine/record.h"
#include "transport/transport.h"

namespace commlib {

// Tracks the membership events that concern one communicator, and turns them into errors for its
// calls. Unless a function says otherwise, only the thread that drives the communicator may call
// it.
class FaultMonitor final : Node::Listener {
 public:
  FaultMonitor(Node& node, const Group& group, const Notifier& notifier);
  ~FaultMonitor();

  // Any thread: this rank has submitted the collective `number`.
  void enter(uint64_t number) {
    entered_.store(number);
    if (number <= probed_.load()) publish(MembershipEvent::kProbeReply, group_.rank, number);
  }
  // Any thread: asks who has entered `number`. absent() names those who have not answered.
  void probe_progress(uint64_t number) {
    node_.publish({MembershipEvent::kProbe, 0, group_.id, number});
  }
  std::vector<int> absent(uint64_t number) const;

  // Any thread: the ranks that a send or receive may be with.
  std::vector<int> peers_of(const Call& message) const;

  const Naming& naming() const { return group_.naming; }
  record::Writer& record() { return record_; }

  bool has_events() const { return has_events_.load(); }
  // False as long as every rank is known to be healthy.
  bool has_faults() const { return has_faults_ || has_events(); }
  // The error that keeps `call` from starting, if there is one.
  Error check_at_start(const Call& call) { return find_error(call, true, 0, Reach::kUnknown); }
  // The error that ends `call`, if there is one by now. The driver has polled it after `looked`,
  // and it had then not moved for `quiet`. `reach` is that of the rank that it waits for.
  Error check_waiting(const Call& call, Seconds looked, Seconds quiet, Reach reach);
  // For a probe that has given up with no message.
  Error check_empty_probe(const Call& call);
  // For a call that a device has, even one that it has just finished. A rank that aborts its
  // kernels lets those of the others end without their data.
  Error check_on_device(const Call& call);
  // Whether all other ranks have closed, or are lost.
  bool have_all_left();
  // Call it after check_waiting() found no error. A dead rank that used shared memory has no data
  // in flight, so a call that has polled for it in vain after `quiet_since` fails at once.
  Error check_dead_shm_peer(const Call& call, Seconds quiet_since) const;

  void announce_break(const Error& error, uint64_t number);
  // This rank closes before it has done work that the others are waiting for.
  void announce_early_close(uint64_t number) {
    announce_break({COMMLIB_PEER_LOST, {}, {group_.rank}}, number);
  }
  void announce_close(uint64_t finished, MembershipEvent::CloseReason closing) {
    publish(MembershipEvent::kClosed, group_.rank, finished, closing);
  }

 private:
  using ByRank = std::map<int, Gossip::Entry>;

  void on_event() override;
  std::optional<uint64_t> on_progress_probe(uint64_t group, uint64_t number) override;
  void publish(MembershipEvent::Kind kind, int rank, uint64_t value, uint64_t status = 0);
  void refresh();
  void refresh_parent();
  Error find_error(const Call& call, bool starting, Seconds quiet, Reach reach);
  ByRank::const_iterator first_break() const;
  Error lost_error(const Call& call, std::vector<int> ranks) const;
  Error closed_parent_error(const Call& call, const std::vector<int>& ranks) const;
  std::string hosts_of(const std::vector<int>& ranks) const;
  Error excluded_error(const Call& call) const;
  Error disconnected_error(const Call& call) const;
  Error relayed_error(const Call& call, int rank, const MembershipEvent& event) const;

  Node& node_;
  const Group& group_;
  const Notifier& notifier_;
  record::Writer record_;
  std::map<int, int> rank_of_;
  std::atomic<uint64_t> entered_ = 0, probed_ = 0;
  std::atomic<bool> has_events_ = true;

  bool has_faults_ = false;
  // The time that the driver has spent polling. Grace periods run on this clock, so that they
  // cannot pass while the thread is descheduled with the data already there.
  Seconds polled_ = 0, looked_ = 0;
  std::map<uint64_t, Seconds> noticed_;       // on that clock, by an entry's serial
  std::map<int, Seconds> unreachable_since_;  // on that clock, by rank
  Error failure_;
  commlib_status parent_broke_ = COMMLIB_OK;  // of a split
  ByRank closed_parent_;                      // of a sub-group
  ByRank lost_, left_, closed_, broke_, blamed_;
  ByRank lost_after_closing_;  // by silence, so perhaps with data undelivered
  // The two ranks of a failed link; this one first, if it is either.
  std::optional<std::pair<int, int>> disconnected_;
  bool is_corrupted_ = false;  // that link
};

}  // namespace commlib
