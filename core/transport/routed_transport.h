#pragma once

#include <memory>
#include <utility>

#include "transport/transport.h"

namespace commlib {

// Three transports as one. `near` reaches the peers that share memory with this rank, and `fabric`
// the others, except that messages with kPrivateTag go to those through `tcp`.
class RoutedTransport final : public Transport {
 public:
  RoutedTransport(std::unique_ptr<Transport> near, std::unique_ptr<Transport> fabric,
                  std::unique_ptr<Transport> tcp, const std::vector<bool>& is_near)
      : near_(std::move(near)), fabric_(std::move(fabric)), tcp_(std::move(tcp)) {
    for (const bool each : is_near) usual_.push_back(each ? near_.get() : fabric_.get());
  }

  void send(Transfer& transfer) override { route(transfer.peer, transfer.tag).send(transfer); }
  void receive(Transfer& transfer) override {
    route(transfer.peer, transfer.tag).receive(transfer);
  }
  bool cancel(Transfer& transfer) override { return usual_[transfer.peer]->cancel(transfer); }
  std::optional<Arrival> find(int peer, uint64_t tag) override {
    return usual_[peer]->find(peer, tag);
  }
  void listen(int peer, bool starts) override { usual_[peer]->listen(peer, starts); }
  void set_observer(ArrivalObserver& observer) override {
    for (Transport* each : all_) each->set_observer(observer);
  }
  bool progress() override {
    bool moved = false;
    for (Transport* each : all_) moved |= each->progress();
    return moved;
  }
  void add_poll_fds(std::vector<pollfd>& sockets) override {
    for (Transport* each : all_) each->add_poll_fds(sockets);
  }
  Reach reach(int peer) const override { return route(peer, 0).reach(peer); }
  Reach private_reach(int peer) const override { return route(peer, kPrivateTag).reach(peer); }
  bool wind_down() override {
    bool delivered = true;
    for (Transport* each : all_) delivered &= each->wind_down();
    return delivered;
  }
  void abandon() override {
    for (Transport* each : all_) each->abandon();
  }

 private:
  Transport& route(int peer, uint64_t tag) const {
    Transport* const usual = usual_[peer];
    return tag & kPrivateTag && usual == fabric_.get() ? *tcp_ : *usual;
  }

  const std::unique_ptr<Transport> near_, fabric_, tcp_;
  Transport* const all_[3] = {near_.get(), fabric_.get(), tcp_.get()};
  std::vector<Transport*> usual_;  // by peer
};

}  // namespace commlib
