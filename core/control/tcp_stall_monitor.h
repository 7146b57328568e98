#pragma once

#include <sys/types.h>

#include <map>

#include "base/fd.h"
#include "control/liveness_clock.h"

namespace commlib {

// Notices TCP data connections on which nothing gets through, as when a firewall forgets one.
// They carry no heartbeat, but the kernel knows what goes unacknowledged. A peer that is only
// busy still acknowledges, even with its buffer full; TCP_USER_TIMEOUT would drop that peer.
//
// It holds no descriptor, so that a connection still ends when its owner closes it. Not
// thread-safe.
class TcpStallMonitor {
 public:
  explicit TcpStallMonitor(LivenessClock& clock) : clock_(clock) {}

  void add(int member, const Fd& socket);
  // Call it once for each heartbeat. A connection that stays stuck well past the timeout is ended.
  void add_silences(Silences& silences);
  // Ends the connections to a member, so that not even `close` waits for it.
  void disconnect(int member);

 private:
  struct Connection {
    int member;
    ino_t inode;  // tells the socket from whatever gets its descriptor later
    int retries = 0;
    Seconds stuck_since = kForever;
  };

  void forget_closed();

  LivenessClock& clock_;
  std::map<int, Connection> connections_;  // by descriptor
};

}  // namespace commlib
