#pragma once

#include <chrono>
#include <future>
#include <memory>
#include <string>
#include <thread>

#include "base/notifier.h"
#include "base/queue.h"
#include "base/spin_lock.h"
#include "control/group.h"
#include "control/network.h"
#include "transport/arrivals.h"
#include "transport/tcp_link.h"

namespace commlib {

// The transport over a plugin's network.
//
// On first use two peers open an authenticated connection of ours, and each side's control thread
// sends its worker's address as the preamble. The connection then stays open and idle as long as
// the worker exists, so its end promptly and reliably signals that the worker is gone.
class PluginTransport final : public Transport {
 public:
  // The arguments must outlive it.
  PluginTransport(Node& node, const Group& group, const Notifier& notifier, size_t window);
  ~PluginTransport() override;

  void send(Transfer& transfer) override;
  void receive(Transfer& transfer) override;
  bool cancel(Transfer& transfer) override;
  std::optional<Arrival> find(int peer, uint64_t tag) override;
  void listen(int peer, bool starts) override;
  void set_observer(ArrivalObserver& observer) override { observer_ = &observer; }
  bool progress() override;
  void add_poll_fds(std::vector<pollfd>& sockets) override;
  Reach reach(int peer) const override;
  bool wind_down() override;
  void abandon() override;

 private:
  struct Early : ArrivalLinks<Early> {};
  struct Peer {
    std::unique_ptr<TcpLink> connection;
    std::string preamble;  // the bytes so far: a length, then the address
    bool connected = false;
    Queue<Transfer> sends, receives;  // held until then
    Arrivals<Early> envelopes;        // that the plugin holds
    uint64_t arrivals = 0;
    mutable Seconds connection_checked = 0, failed_since = kForever;
    mutable bool warned = false;
  };

  static void announce(void* self, int32_t rank, uint64_t tag);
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
  ArrivalObserver* observer_ = nullptr;
  std::vector<Peer> peers_;
  std::vector<int> connecting_;  // the peers that have been dialled, and are not yet connected
  std::chrono::microseconds backoff_ = {};  // in place of the next sleep, if that is not possible

  // Between the thread that drives and the polling thread.
  mutable SpinLock lock_;
  Network::Worker worker_;  // after the connections, so that it is destroyed first
  bool driven_ = false;     // since the polling thread last checked
  int listeners_ = 0;
  std::promise<void> stop_;
  std::thread poller_;
};

}  // namespace commlib
