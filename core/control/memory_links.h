#pragma once

#include <poll.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <vector>

#include "control/connection.h"

namespace commlib {

// Passes descriptors of shared memory to the members of this host, over Unix connections that each
// carry them one way. Those stay open, since a handshake takes longer than all else that a new
// group needs. Not thread-safe.
class MemoryLinks {
 public:
  struct Callbacks {
    // Opens a connection, which then comes to add_outgoing().
    std::function<void(int member, bool is_retry)> dial;
    std::function<void(int member, uint64_t channel, Fd memory)> received;
  };

  explicit MemoryLinks(Callbacks callbacks) : callbacks_(std::move(callbacks)) {}

  void send(int member, uint64_t channel, Fd memory);
  // Drops what has not been sent for `channel`.
  void forget(uint64_t channel);
  void add_outgoing(int member, ConnectionPtr connection);
  void add_incoming(int member, ConnectionPtr connection);

  void add_poll_fds(std::vector<pollfd>& fds) const;
  // `fds` starts with what add_poll_fds() added. Returns how many those are.
  size_t handle(const pollfd* fds);
  // Whether handle() has a full socket to try again.
  bool has_backlog() const;

 private:
  struct Outgoing {
    ConnectionPtr connection;  // null while it is being dialled
    std::deque<std::pair<uint64_t, Fd>> unsent;
  };
  struct Incoming {
    int member;
    ConnectionPtr connection;
  };

  void flush(int member, Outgoing& link);
  bool receive(const Incoming& link);

  Callbacks callbacks_;
  std::map<int, Outgoing> outgoing_;
  std::list<Incoming> incoming_;
};

}  // namespace commlib
