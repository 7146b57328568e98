#pragma once

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "control/handshake.h"
#include "control/job_info.h"
#include "control/liveness_clock.h"
#include "control/memory_links.h"

namespace commlib {

// Opens and accepts authenticated connections. Not thread-safe.
class ConnectionManager {
 public:
  struct Callbacks {
    std::function<void(int member, ConnectionPtr)> control_connection;
    std::function<void(int member, Connection&)> data_connection;
    // Nothing listens at its address.
    std::function<void(int member)> unreachable;
    // A handshake with it has failed authentication.
    std::function<void(int member)> corrupted;
    std::function<void()> delivered;
  };

  ConnectionManager(const JobInfo& job, LivenessClock& clock, Callbacks callbacks);

  // It retries until it connects, or until cancel_retries().
  // Two members that dial each other for one data channel end up with the same one connection.
  void dial(int member, Purpose purpose, uint64_t channel);
  void send_memory(int member, uint64_t channel, Fd memory);
  // Has every data connection of `channel` start with `preamble`, whoever dials, and whenever.
  void set_preamble(uint64_t channel, std::string preamble);
  // The data connection or memory from `member`, once it has been delivered.
  ConnectionPtr take(int member, uint64_t channel);
  Fd take_memory(int member, uint64_t channel);
  // All data connections that have been delivered for `channel`, by member.
  std::map<int, ConnectionPtr> take_all(uint64_t channel);
  // Connections for `channel` that arrive later are closed.
  void forget(uint64_t channel);
  // Stops dialling the members for which `is_unreachable` holds. An attempt that is under way goes
  // on: a member may have answered it, sent its data and left, before we have read the answer.
  void cancel_retries(const std::function<bool(int member)>& is_unreachable);
  void add_silences(Silences& silences) const;
  // Call it after each round of heartbeats. See commlib_tls_pad.
  void pad_idle_connections();

  void add_poll_fds(std::vector<pollfd>& fds) const;
  // `fds` starts with what add_poll_fds() added.
  void handle(const pollfd* fds, size_t count);
  // How soon handle() has work even without an event.
  Seconds next_timeout() const;

 private:
  using Key = std::pair<uint64_t, int>;  // channel, member
  // Times are on the LivenessClock.
  struct Pending {
    Handshake handshake;
    Seconds since;  // of an outgoing one: its first attempt
    int attempts;
    int corrupted_attempts = 0;
  };
  struct Retry {
    Dial dial;
    Seconds since;
    int attempts;
    int corrupted_attempts = 0;
  };

  void dial_for_memory(int member, bool is_retry);
  void on_memory(int member, uint64_t channel, Fd memory);
  void try_connect(Retry attempt);
  void retry_later(Retry attempt, int error);
  bool is_valid(const Dial& dial) const;
  void accept(const Fd& listener);
  bool advance(Pending& pending);
  void on_failed_dial(Pending& pending, Handshake::State state);

  const JobInfo& job_;
  LivenessClock& clock_;
  Callbacks callbacks_;
  MemoryLinks memory_links_;
  std::list<Pending> pending_;
  std::multimap<Seconds, Retry> retries_;  // by when each is due
  // While there is no descriptor to accept a connection with, the listeners are tried, not watched.
  Seconds out_of_fds_since_ = kForever;
  std::set<Key> claimed_;  // data connections that are being dialled, or have been connected
  std::map<Key, ConnectionPtr> delivered_;
  std::map<Key, Fd> delivered_memory_;
  std::vector<std::weak_ptr<Connection>> encrypted_;
  Seconds padded_ = 0;
  std::map<uint64_t, std::string> preambles_;  // by channel
  std::deque<uint64_t> forgotten_;             // the latest channels
};

}  // namespace commlib
