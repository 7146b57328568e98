#pragma once

#include <cstdint>
#include <deque>
#include <unordered_map>
#include <vector>

#include "worker.h"

namespace commlib::ucx {

// Tagged messages over a worker. UCX orders them, and moves them straight between the callers'
// buffers.
//
// This class does the matching. It takes each message from UCX as it arrives, and looks its tag up
// in a hash table. UCX searches one list for all receives that ignore a bit of the tag, and has
// about a thousand lists for the rest, so its own matching slows down as receives are posted.
//
// UCX also keeps any number of unmatched messages, and this class sets the bound:
//
// - An expected message goes at once. After a window's worth, one is sent synchronously: they are
//   received in order, so when that one is done none is waiting.
// - Any other is charged to the sender's credit, which the receiver hands back as it receives.
// - Without credit the sender makes an empty offer. The data follows once the receiver has accepted
//   that. Both sides count the offers, and the count is the ticket that names one.
class Messenger {
 public:
  Messenger(const Network& network, const commlib_worker_config& config);

  const Log& log() const { return log_; }
  Worker& worker() { return worker_; }

  // See commlib_transport_table.
  void send(int peer, uint64_t tag, const void* data, size_t size, bool expected, void* transfer);
  void receive(int peer, uint64_t tag, size_t most, void* transfer);
  bool cancel(int peer, uint64_t tag, void* transfer);
  bool progress();
  bool is_idle() const { return unfinished_ == 0; }
  void abandon();

 private:
  enum class Role : uint8_t {
    kSend,
    kExpectedSend,
    kAcceptedSend,
    kReceive,
    kAcceptance,
    kMessage,
    kOffer
  };
  // A send or a receive. Or else a message or an offer that has come before its receive.
  struct Entry {
    Messenger* owner;
    void* transfer;  // the core's
    void* data;      // of a send; or a message's handle
    size_t size;
    uint64_t tag;  // or the ticket of an offer, or of a send that has been accepted
    int peer;
    Role role;
    bool is_charged = false;
    bool in_flight = false;  // UCX holds the caller's memory
    Entry* next = nullptr;

    bool has_arrived() const { return role >= Role::kMessage; }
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
    uint64_t offers_made = 0, offers_seen = 0;
    int queued = 0;  // offers, acceptances and accepted sends that UCX has yet to send
    // What waits because there are too many of those: the last entry of a circular list.
    Entry* backlog = nullptr;
  };

  Entry& add(const Entry& entry);
  void recycle(Entry& entry);
  void finish(Entry& entry);
  Entry* take_partner(uint64_t key, Entry& entry);
  void on_arrival(ucp_tag_message_h message, const ucp_tag_recv_info_t& info);
  void match(Entry& receive, Entry& arrival);
  void dispatch(Entry& entry);
  void dispatch_in_order(Entry& entry);
  bool dispatch_backlogs();
  void post_notice(int peer, uint64_t tag);
  void post_send(Entry& entry, uint64_t tag, bool synchronous);
  void post_receive(Entry& entry, ucp_tag_message_h message, size_t size);
  void on_released(Entry& entry, ucs_status_t status);
  void repay(int peer);

  const Log& log_;
  const commlib_worker_config config_;
  std::vector<Account> accounts_;
  std::deque<Entry> entries_;  // which never moves them
  Entry* spare_ = nullptr;
  // By the peer's rank and the tag: the last of a circular list, either of entries that have
  // arrived, or of those that wait for an arrival.
  std::unordered_map<uint64_t, Entry*> unmatched_;
  decltype(unmatched_)::node_type spare_node_;  // keeps the allocator off the latency path
  std::vector<int> backlogged_;                 // peers
  int unfinished_ = 0;
  bool is_abandoned_ = false;
  // Last, because its end calls back into the rest.
  Worker worker_;
};

}  // namespace commlib::ucx
