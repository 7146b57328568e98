#pragma once

#include <chrono>
#include <future>
#include <memory>
#include <string>
#include <thread>

#include "base/notifier.h"
#include "base/queue.h"
#include "control/group.h"
#include "control/network.h"
#include "transport/spin_lock.h"
#include "transport/tcp_link.h"

namespace commlib {

// The transport over a plugin's network.
//
// On first use two peers open a line, an authenticated connection of ours, and each side's control
// thread sends its worker's address down it. The line then stays open and silent for as long as
// the worker is there, so that its end is prompt and certain news.
class PluginTransport final : public Transport {
 public:
  // The arguments must outlive it.
  PluginTransport(Node& node, const Group& group, const Notifier& notifier, size_t window);
  ~PluginTransport() override;

  void send(Transfer& transfer) override;
  void receive(Transfer& transfer) override;
  bool progress() override;
  void add_poll_fds(std::vector<pollfd>& sockets) override;
  Reach reach(int peer) const override;
  bool wind_down() override;
  void abandon() override;

 private:
  struct Peer {
    std::unique_ptr<TcpLink> connection;
    std::string preamble;  // what has come of it: a length, then the address
    bool connected = false;
    Queue<Transfer> sends, receives;  // held until then
    mutable Seconds connection_checked = 0, failed_since = kForever;
    mutable bool warned = false;
  };

  Peer& dial(int rank);
  bool connect(int rank);
  void pass_send(Transfer& transfer);
  void pass_receive(Transfer& transfer);
  static bool is_disconnected(const Peer& peer);
  void poll_when_idle(std::shared_future<void> stopped);

  Node& node_;
  const Group& group_;
  const Notifier& notifier_;
  const Network& network_;
  const commlib_transport_table& table_;
  std::vector<Peer> peers_;
  std::vector<int> connecting_;             // the peers that have a line, and are not yet connected
  std::chrono::microseconds backoff_ = {};  // in place of the next sleep, if that is not possible

  // Between the thread that drives and the one that tends.
  mutable SpinLock lock_;
  Network::Worker worker_;  // after the lines, so that it is gone before they end
  bool driven_ = false;     // since the tender last looked
  std::promise<void> stop_;
  std::thread poller_;
};

}  // namespace commlib
