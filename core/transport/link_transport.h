#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "transport/channel.h"
#include "transport/transport.h"

namespace commlib {

// The transport over shared memory, TCP, or each where it reaches. Links open on demand.
class LinkTransport final : public Transport {
 public:
  using Open = std::function<std::unique_ptr<Link>(int peer)>;

  // The bytes that one peer may send with no posted receive. A rank's total stays near 2 MiB.
  static size_t window(int ranks);

  LinkTransport(int ranks, Open open) : open_(std::move(open)), peers_(ranks) {}

  void send(Transfer& transfer) override { activate(transfer.peer).send(transfer); }
  void receive(Transfer& transfer) override { activate(transfer.peer).receive(transfer); }
  bool cancel(Transfer& transfer) override { return activate(transfer.peer).cancel(transfer); }
  std::optional<Arrival> find(int peer, uint64_t tag) override { return activate(peer).find(tag); }
  void listen(int peer, bool starts) override { activate(peer).listen(starts); }
  void set_observer(ArrivalObserver& observer) override { observer_ = &observer; }
  bool progress() override;
  void add_poll_fds(std::vector<pollfd>& sockets) override;
  Reach reach(int peer) const override;
  bool wind_down() override;
  void abandon() override { active_.clear(); }

 private:
  struct Peer {
    std::unique_ptr<Channel> channel;
    bool active = false;
  };

  Channel& activate(int rank) {
    Peer& peer = peers_[rank];
    if (!peer.active) add_to_active(rank);
    return *peer.channel;
  }
  void add_to_active(int rank);

  Open open_;
  ArrivalObserver* observer_ = nullptr;
  std::vector<Peer> peers_;
  std::vector<Peer*> active_;
};

}  // namespace commlib
