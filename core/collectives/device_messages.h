#pragma once

#include <list>
#include <set>
#include <tuple>

#include "collectives/device_backend.h"

namespace commlib {

// Carries messages from device to device, once the host has matched a send with its receive.
// Messages that are next to each other in the order of launches go as one group.
class DeviceMessages {
 public:
  // What each end tells the other.
  struct Proposal {
    uint64_t time;
    uint64_t has_comm;            // and it serves messages
    commlib_device_comm_id pair;  // from the lower rank, unless it has the group's communicator
  };

  DeviceMessages(const Group& group, DeviceBackend& devices) : group_(group), devices_(devices) {}

  bool can_reach(int peer) const { return devices_.shares_network_with(peer); }
  // Fills in `mine`. `serial` is the sender's number for the message.
  Task propose(Call& call, uint64_t serial, Proposal& mine);
  Task carry(Call& call, Proposal mine, Proposal theirs);

 private:
  using Route = std::tuple<DeviceComm*, int, Kind>;

  struct Message {
    Call& call;
    DeviceComm& comm;
    int peer;  // its rank in `comm`
    bool is_started = false;

    Route route() const { return {&comm, peer, call.kind}; }
  };

  void start_with_followers(Message& first);

  const Group& group_;
  DeviceBackend& devices_;
  std::map<int, commlib_device_comm_id> pair_ids_;  // by peer
  int undecided_ = 0;
  std::list<Message*> decided_;  // and not started
  std::set<Route> used_routes_;
};

}  // namespace commlib
