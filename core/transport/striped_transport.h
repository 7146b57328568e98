#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "transport/transport.h"

namespace commlib {

// Several transports side by side, for a link that one connection cannot fill. A large `exact`
// message to a far peer is cut into a stripe for each. All else takes the first.
class StripedTransport final : public Transport {
 public:
  using Opener = std::function<std::unique_ptr<Transport>(int stream)>;

  StripedTransport(Opener open, std::vector<bool> is_far)
      : open_(std::move(open)), is_far_(std::move(is_far)) {
    set_streams(1);
  }

  void send(Transfer& transfer) override { post(transfer, &Transport::send); }
  void receive(Transfer& transfer) override { post(transfer, &Transport::receive); }
  bool cancel(Transfer& transfer) override { return streams_[0]->cancel(transfer); }
  std::optional<Arrival> find(int peer, uint64_t tag) override {
    return streams_[0]->find(peer, tag);
  }
  void listen(int peer, bool starts) override { streams_[0]->listen(peer, starts); }
  void set_observer(ArrivalObserver& observer) override { streams_[0]->set_observer(observer); }
  bool progress() override;
  void add_poll_fds(std::vector<pollfd>& sockets) override;
  Reach reach(int peer) const override;
  bool wind_down() override;
  void abandon() override;
  int set_streams(int count) override;

 private:
  // It is woken by one unfinished stripe at a time.
  struct Striped : Waiter {
    Transfer* whole;
    std::vector<Transfer> stripes;
    std::list<Striped>::iterator place;
  };

  // Finishes the whole if all stripes are done, and otherwise waits for one that is not.
  void review(Striped& message);
  void post(Transfer& transfer, void (Transport::*start)(Transfer&));

  const Opener open_;
  // One that is no longer used stays open: its peer may not have read everything yet.
  std::vector<std::unique_ptr<Transport>> streams_;
  size_t used_ = 0;
  const std::vector<bool> is_far_;  // by peer
  std::list<Striped> under_way_;
  Queue<Waiter> woken_;  // of those
};

}  // namespace commlib
