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

namespace commlib {

// Opens and accepts authenticated connections. Not thread-safe.
class ConnectionManager {
 public:
  struct Callbacks {
    std::function<void(int member, Fd socket)> control_connection;
    std::function<void(int member, const Fd& socket)> data_connection;
    // Nothing listens at its address.
    std::function<void(int member)> unreachable;
    std::function<void()> delivered;
  };

  ConnectionManager(const JobInfo& job, LivenessClock& clock, Callbacks callbacks)
      : job_(job), clock_(clock), callbacks_(std::move(callbacks)) {}

  // It retries until it connects, or until cancel_retries().
  // Two members that dial each other for one data channel end up with the same one connection.
  void dial(int member, Purpose purpose, uint64_t channel, Fd attachment = {});
  // Has every data connection of `channel` start with `preamble`, whoever dials, and whenever.
  void set_preamble(uint64_t channel, std::string preamble);
  // The data connection or memory from `member`, once it has been delivered.
  Fd take(int member, uint64_t channel);
  // All that have been delivered for `channel`, by member.
  std::map<int, Fd> take_all(uint64_t channel);
  // Connections for `channel` that arrive later are closed.
  void forget(uint64_t channel);
  // Stops dialling the members for which `is_unreachable` holds. An attempt that is under way goes
  // on: a member may have answered it, sent its data and left, before we have read the answer.
  void cancel_retries(const std::function<bool(int member)>& is_unreachable);
  void add_silences(Silences& silences) const;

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
  };
  struct Retry {
    Dial dial;
    Fd attachment;
    Seconds since;
    int attempts;
  };

  void try_connect(Retry attempt);
  void retry_later(Retry attempt, int error);
  bool is_valid(const Dial& dial) const;
  void accept(const Fd& listener);
  bool advance(Pending& pending);

  const JobInfo& job_;
  LivenessClock& clock_;
  Callbacks callbacks_;
  std::list<Pending> pending_;
  std::multimap<Seconds, Retry> retries_;  // by when each is due
  // While there is no descriptor to accept a connection with, the listeners are tried, not watched.
  Seconds out_of_fds_since_ = kForever;
  std::set<Key> claimed_;  // data connections that are being dialled, or have been connected
  std::map<Key, Fd> delivered_;
  std::map<uint64_t, std::string> preambles_;  // by channel
  std::deque<uint64_t> forgotten_;             // the latest channels
};

}  // namespace commlib
