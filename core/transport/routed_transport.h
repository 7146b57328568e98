#pragma once

#include <memory>
#include <utility>

#include "transport/transport.h"

namespace commlib {

// Two transports as one: each peer is reached by one of them.
class RoutedTransport final : public Transport {
 public:
  RoutedTransport(std::unique_ptr<Transport> near, std::unique_ptr<Transport> far,
                  const std::vector<bool>& is_near)
      : near_(std::move(near)), far_(std::move(far)) {
    for (const bool each : is_near) routes_.push_back(each ? near_.get() : far_.get());
  }

  void send(Transfer& transfer) override { routes_[transfer.peer]->send(transfer); }
  void receive(Transfer& transfer) override { routes_[transfer.peer]->receive(transfer); }
  bool has_message(int peer, uint64_t tag) override {
    return routes_[peer]->has_message(peer, tag);
  }
  void listen(int peer, bool starts) override { routes_[peer]->listen(peer, starts); }
  void set_observer(ArrivalObserver& observer) override {
    near_->set_observer(observer);
    far_->set_observer(observer);
  }
  bool progress() override {
    const bool moved = near_->progress();
    return far_->progress() || moved;
  }
  void add_poll_fds(std::vector<pollfd>& sockets) override {
    near_->add_poll_fds(sockets);
    far_->add_poll_fds(sockets);
  }
  Reach reach(int peer) const override { return routes_[peer]->reach(peer); }
  bool wind_down() override {
    const bool delivered = near_->wind_down();
    return far_->wind_down() && delivered;
  }
  void abandon() override {
    near_->abandon();
    far_->abandon();
  }

 private:
  std::unique_ptr<Transport> near_, far_;
  std::vector<Transport*> routes_;  // by peer
};

}  // namespace commlib
