#include "collectives/device_messages.h"

#include <algorithm>

#include "base/hash.h"

namespace commlib {
namespace {

// How long a message waits for those that belong with it. The peer may post them only after it has
// received this one, and it is safe to go ahead.
constexpr Seconds kGroupDelay = 0.02;
// On more ranks than this, NCCL may serve the peers of a group one after another, in an order of
// its own. So each pair of ranks then has its own device communicator.
constexpr int kMostRanks = 8;

}  // namespace

Task DeviceMessages::propose(Call& call, uint64_t serial, Proposal& mine) {
  const Seconds end = now() + kGroupDelay;
  co_await DeviceBackend::await_order(
      call, [&] { return call.device->batch.round_before.expired() || now() > end; });
  const int peer = call.root, sender = call.kind == Kind::kSend ? group_.rank : peer;
  mine = {0, group_.size <= kMostRanks && devices_.has_launched_collective(), {}};
  if (!mine.has_comm && group_.rank < peer) {
    if (!pair_ids_.contains(peer)) pair_ids_[peer] = DeviceComm::make_id();
    mine.pair = pair_ids_[peer];
  }
  mine.time = call.device->ticket.propose(mix(mix(~group_.id, sender), serial));
  ++undecided_;
}

Task DeviceMessages::carry(Call& call, Proposal mine, Proposal theirs) {
  DeviceWork& work = *call.device;
  work.ticket.decide(std::max(mine.time, theirs.time));
  --undecided_;
  const std::weak_ptr<void> rest_of_batch = std::exchange(work.batch, {}).whole;

  const int peer = call.root;
  const bool is_lower = group_.rank < peer;
  Message message =
      mine.has_comm || theirs.has_comm
          ? Message{call, devices_.comm(), peer}
          : Message{call, devices_.pair_with(peer, is_lower ? mine.pair : theirs.pair, work),
                    is_lower};
  decided_.push_back(&message);
  const Seconds end = now() + kGroupDelay;
  co_await DeviceBackend::await_order(call, [&] {
    if (message.is_started) return true;
    return ((!undecided_ && rest_of_batch.expired()) || now() > end) &&
           work.ticket.follows(nullptr);
  });
  if (!message.is_started) start_with_followers(message);
  co_await devices_.finish(call, message.comm);
}

// The peers may group the same messages differently. That is safe as long as no message of a group
// has to wait for one that comes after it in the order of launches.
void DeviceMessages::start_with_followers(Message& first) {
  // Connecting to a peer would block the whole group.
  const bool connects = used_routes_.insert(first.route()).second;
  std::vector<commlib_command> commands;
  std::map<Route, std::vector<size_t>> sizes;
  size_t round = 0;
  for (auto next = std::ranges::find(decided_, &first); next != decided_.end();) {
    Message& message = **next;
    const Call& call = message.call;
    // A larger message than the one before takes more of NCCL's channels, on which it would count
    // as part of an earlier round.
    std::vector<size_t>& earlier = sizes[message.route()];
    const size_t bytes = call.in.bytes() + call.out.bytes();
    if (earlier.size() < round || (!earlier.empty() && bytes > earlier.back())) break;
    round = earlier.size();
    earlier.push_back(bytes);

    decided_.erase(next);
    message.is_started = true;
    commands.push_back({call.device->get(),
                        call.kind == Kind::kSend ? COMMLIB_COMMAND_SEND : COMMLIB_COMMAND_RECEIVE,
                        COMMLIB_SUM, message.peer, false, call.in.layout(), call.out.layout(),
                        nullptr, nullptr});
    if (connects) break;
    next = std::ranges::find_if(decided_, [&](const Message* other) {
      return other->call.device->ticket.follows(&call.device->ticket) &&
             &other->comm == &first.comm && used_routes_.contains(other->route());
    });
  }
  devices_.start(first.comm, commands);
}

}  // namespace commlib
