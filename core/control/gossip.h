#pragma once

#include <poll.h>

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "base/clock.h"
#include "control/connection.h"
#include "control/frames.h"
#include "control/liveness_clock.h"

namespace commlib {

// Floods membership events over the control connections, and remembers them. Not thread-safe.
//
// A connection carries events in the order in which they were learnt. So a member that receives an
// event already has every event that its sender knew, or is about to get a newer one in its place.
class Gossip {
 public:
  struct Entry {
    MembershipEvent event;
    Seconds learnt;
    uint64_t serial;
  };
  struct Callbacks {
    // Each event that changes what is known.
    std::function<void(const MembershipEvent&)> on_event;
    // Gives this member's answer to a status query, in at most kMaxReport bytes.
    std::function<std::string(size_t depth)> describe;
    // An answer to one of this member's status queries.
    std::function<void(uint64_t query_id, int member, std::string_view)> report;
  };

  Gossip(int me, int members, LivenessClock& clock, Callbacks callbacks)
      : me_(me), members_(members), clock_(clock), callbacks_(std::move(callbacks)) {}

  void add_connection(int member, ConnectionPtr connection);
  bool has_connection(int member) const;
  void learn(const MembershipEvent& event);
  void flush();
  // What is known about a process, or null.
  const MembershipEvent* find(MembershipEvent::Kind kind, int member) const;
  bool has_departed(int member) const;
  bool is_disconnected_from(int member) const;
  std::vector<Entry> about(uint64_t group) const;
  void announce_leave(Seconds deadline);

  void send_heartbeats();
  void add_silences(Silences& silences) const;
  // Asks every member, this one too. `query_id` must be higher each time. The answers come back
  // along the connections over which the query first arrived, so they need no new connection.
  void query_all(uint64_t query_id, size_t depth) {
    forward_query({MembershipEvent::kStatusQuery, me_, 0, query_id, depth});
  }

  void add_poll_fds(std::vector<pollfd>& fds) const;
  void handle(const pollfd* fds, size_t count);

 private:
  // The other end of one connection. Two members that dial each other have two.
  struct Neighbour {
    int member;
    ConnectionPtr connection;
    FrameReader incoming;
    Seconds last_received;
    std::string outgoing = {};
    // Between its kHeartbeat and its kLeft, the end of the connection means that the member died.
    bool is_established = false;
    // TCP timed out, which does not mean that the member is dead.
    bool timed_out = false;
    // Ignored, but kept open: closing it would tell the other side that this member died.
    bool is_parked = false;
  };
  struct ReplyRoute {
    uint64_t query_id = 0;
    int member = 0;
  };
  using Key = std::tuple<uint64_t, MembershipEvent::Kind, int, uint64_t>;

  static Key key_of(const MembershipEvent& event);
  static void flush(Neighbour& neighbour);
  bool receive(Neighbour& neighbour);
  bool parse(Neighbour& neighbour, std::string_view bytes);
  void broadcast(const MembershipEvent& event);
  bool should_ignore(const Neighbour& neighbour) const;
  void forward_query(const MembershipEvent& query, int from = 0);
  void send_report(const MembershipEvent& header, std::string_view report);

  int me_, members_;
  LivenessClock& clock_;
  Callbacks callbacks_;
  std::list<Neighbour> neighbours_;
  std::map<Key, Entry> known_;
  uint64_t serial_ = 0;
  std::map<int, ReplyRoute> reply_routes_;  // by the member that sent the query
};

}  // namespace commlib
