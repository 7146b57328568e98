#pragma once

#include <functional>
#include <string>
#include <vector>

#include "network.h"

namespace commlib::ucx {

// A UCP worker and its endpoints, from creation to destruction.
//
// Each communicator has its own. So no two threads contend for one, and destroying it is a sure way
// to get back the memory of transfers that a lost peer left half done.
class Worker {
 public:
  Worker(const Network& network, int peers);
  ~Worker() { destroy(); }
  Worker(const Worker&) = delete;

  // Null once destroyed.
  ucp_worker_h handle() const { return handle_; }
  const std::string& address() const { return address_; }

  void connect(int peer, const void* address);
  // Null unless the connection to `peer` works.
  ucp_ep_h endpoint(int peer) const {
    return peers_[peer].failure.empty() ? peers_[peer].endpoint : nullptr;
  }
  // Empty if there has been none.
  const std::string& failure(int peer) const { return peers_[peer].failure; }
  void fail(int peer, ucs_status_t status) { note_failure(&peers_[peer], nullptr, status); }

  bool progress() { return handle_ && ucp_worker_progress(handle_); }
  // See commlib_transport_table.
  int arm();
  bool flush();

  // Closes the endpoint by force, which cancels its requests.
  void disconnect(int peer);
  // Makes progress until `condition` holds, for a moment at most. Returns whether it does.
  bool progress_until(const std::function<bool()>& condition);
  void destroy();

 private:
  struct Peer {
    ucp_ep_h endpoint = nullptr;
    std::string failure;
    bool flush_started = false;
    bool flushed = false;
  };

  static void note_failure(void* peer, ucp_ep_h, ucs_status_t status);

  ucp_worker_h handle_ = nullptr;
  int events_ = -1;
  std::string address_;
  std::vector<Peer> peers_;
  int closing_ = 0;  // endpoints
};

}  // namespace commlib::ucx
