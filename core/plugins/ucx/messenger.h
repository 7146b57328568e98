#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "worker.h"

namespace commlib::ucx {

// Tagged messages over a worker. UCX matches them, and moves them straight between the callers'
// buffers. But it keeps any number of unmatched messages, and this class sets the bound:
//
// - An expected message goes at once. After a window's worth, one is sent synchronously: they are
//   received in order, so when that one is done none is waiting.
// - Any other is charged to the sender's credit, which the receiver hands back as it receives.
// - Without credit the sender makes an empty, synchronous offer. The data follows once a receive
//   has matched that, and until then later messages with the same tag wait at the sender.
class Messenger {
 public:
  Messenger(const Network& network, const commlib_worker_config& config);

  const Log& log() const { return log_; }
  Worker& worker() { return worker_; }

  // See commlib_transport_table.
  void send(int peer, uint64_t tag, const void* data, size_t size, bool expected, bool* done);
  void receive(int peer, uint64_t tag, void* data, size_t* size, bool* done);
  bool has_message(int peer, uint64_t tag);
  bool progress();
  bool is_idle() const { return unfinished_ == 0; }
  void abandon();

 private:
  struct Transfer {
    Messenger* owner;
    int peer;
    uint64_t tag;
    void* data;
    size_t size;
    size_t* received;  // null in a send
    bool* done;        // null once abandoned
    bool offering = false;
    bool in_flight = false;
    void* request = nullptr;
  };
  // A running total, because UCX may read it as late as when the next one has replaced it.
  struct Repayment {
    uint64_t from;
    uint64_t total;
  };
  struct Account {
    size_t credit;
    size_t owed = 0;      // credit that the peer has yet to get back
    size_t unseen = 0;    // expected bytes since the last synchronous send
    uint64_t repaid = 0;  // by the peer
    Repayment repayment = {};
    // For each tag that has an offer out: the sends behind it.
    std::map<uint64_t, std::deque<Transfer*>> held = {};
  };

  Transfer& begin(const Transfer& transfer);
  bool charge_or_offer(Transfer& transfer);
  void send_accepted(Transfer& transfer);
  void post_send(Transfer& transfer, uint64_t marks, bool synchronous);
  void post_receive(Transfer& transfer, uint64_t marks);
  void track(Transfer& transfer, ucs_status_ptr_t request);
  bool on_released(Transfer& transfer, ucs_status_t status);
  void on_sent(Transfer& transfer, ucs_status_t status);
  void on_received(Transfer& transfer, ucs_status_t status, const ucp_tag_recv_info_t* message);
  void finish(Transfer& transfer);
  bool owes_follow_up() const { return !accepted_.empty() || !creditors_.empty(); }
  void follow_up();
  void repay(int peer);

  const Log& log_;
  const int rank_;
  const size_t window_;
  std::vector<Account> accounts_;
  std::deque<Transfer> transfers_;  // which never moves them
  std::vector<Transfer*> spare_;
  int unfinished_ = 0;
  // What callbacks leave for follow_up(), so that UCX is never entered from within itself.
  std::vector<Transfer*> accepted_;
  std::vector<int> creditors_;
  // Last, because its end calls back into the rest.
  Worker worker_;
};

}  // namespace commlib::ucx
