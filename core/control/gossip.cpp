#include "control/gossip.h"

#include <algorithm>
#include <cerrno>

#include "base/bytes.h"
#include "control/socket.h"

namespace commlib {
namespace {

// A connection with this much unsent data takes no more reports, which would delay its events.
constexpr size_t kMaxBacklog = 16 << 20;

bool is_timeout(int error) {
  return error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH;
}

}  // namespace

void Gossip::add_connection(int member, Fd socket) {
  Connection& connection = connections_.emplace_back(
      Connection{member, std::move(socket), FrameReader(members_), clock_.time()});
  connection.outgoing = bytes_of(MembershipEvent{MembershipEvent::kHeartbeat, me_});
  std::map<uint64_t, const MembershipEvent*> in_order;
  for (const auto& [key, entry] : known_) in_order[entry.serial] = &entry.event;
  for (const auto& [serial, event] : in_order) connection.outgoing += bytes_of(*event);
  if (!should_ignore(connection)) flush(connection);
}

bool Gossip::has_connection(int member) const {
  return std::ranges::any_of(connections_, [&](const Connection& connection) {
    return connection.member == member && !connection.is_parked;
  });
}

Gossip::Key Gossip::key_of(const MembershipEvent& event) {
  const bool by_status =
      event.kind == MembershipEvent::kDisconnected || event.kind >= MembershipEvent::kDropped;
  return {event.group, event.kind, event.member, by_status ? event.status : 0};
}

void Gossip::broadcast(const MembershipEvent& event) {
  for (Connection& connection : connections_) {
    if (!connection.is_parked) connection.outgoing += bytes_of(event);
  }
}

void Gossip::learn(const MembershipEvent& event) {
  const auto [entry, added] = known_.try_emplace(key_of(event));
  if (!added && entry->second.event.value >= event.value) return;
  entry->second = {event, now(), ++serial_};
  broadcast(event);
  callbacks_.on_event(event);
}

const MembershipEvent* Gossip::find(MembershipEvent::Kind kind, int member) const {
  const auto entry = known_.find(key_of({kind, member}));
  return entry == known_.end() ? nullptr : &entry->second.event;
}

bool Gossip::has_departed(int member) const {
  return find(MembershipEvent::kLost, member) || find(MembershipEvent::kLeft, member);
}

bool Gossip::is_disconnected_from(int member) const {
  return known_.contains({0, MembershipEvent::kDisconnected, member, me_}) ||
         known_.contains({0, MembershipEvent::kDisconnected, me_, member});
}

std::vector<Gossip::Entry> Gossip::about(uint64_t group) const {
  std::vector<Entry> entries;
  for (auto it = known_.lower_bound({group, MembershipEvent::kHeartbeat, 0, 0});
       it != known_.end() && it->second.event.group == group; ++it) {
    entries.push_back(it->second);
  }
  return entries;
}

void Gossip::announce_leave(Seconds deadline) {
  broadcast({MembershipEvent::kLeft, me_});
  flush();
  for (Connection& connection : connections_) {
    if (should_ignore(connection)) continue;
    for (; !(connection.outgoing.empty() && wind_down(connection.socket)) && now() < deadline;
         flush(connection)) {
      poll(nullptr, 0, 1);
    }
  }
}

void Gossip::send_heartbeats() {
  for (Connection& connection : connections_) {
    if (connection.outgoing.empty() && !connection.is_parked)
      connection.outgoing = bytes_of(MembershipEvent{MembershipEvent::kHeartbeat, me_});
  }
}

void Gossip::add_silences(Silences& silences) const {
  for (const Connection& connection : connections_)
    silences.note(connection.member, connection.last_received);
}

void Gossip::forward_query(const MembershipEvent& query, int from) {
  ReplyRoute& route = reply_routes_[query.member];
  if (query.value <= route.query_id) return;
  route = {query.value, from};
  broadcast(query);
  const std::string report = callbacks_.describe(query.status);
  send_report(
      {MembershipEvent::kStatusReport, me_, uint64_t(query.member), query.value, report.size()},
      report);
}

void Gossip::send_report(const MembershipEvent& header, std::string_view report) {
  const int asker = static_cast<int>(header.group);
  if (asker == me_) return callbacks_.report(header.value, header.member, report);
  const auto route = reply_routes_.find(asker);
  if (route == reply_routes_.end()) return;
  const auto connection =
      std::ranges::find(connections_, route->second.member, &Connection::member);
  if (connection == connections_.end() || connection->is_parked ||
      connection->outgoing.size() > kMaxBacklog)
    return;
  connection->outgoing.append(bytes_of(header)).append(report);
}

void Gossip::add_poll_fds(std::vector<pollfd>& fds) const {
  for (const Connection& connection : connections_) {
    const int events = connection.outgoing.empty() ? POLLIN : POLLIN | POLLOUT;
    fds.push_back({connection.socket.get(), static_cast<short>(events), 0});
  }
}

// An excluded member may wake, or become reachable again. It would then report all the others as
// lost, so its events are ignored.
bool Gossip::should_ignore(const Connection& connection) const {
  const MembershipEvent* lost = find(MembershipEvent::kLost, connection.member);
  return find(MembershipEvent::kLost, me_) || (lost && lost->status != MembershipEvent::kDied);
}

void Gossip::handle(const pollfd* fds, size_t count) {
  auto connection = connections_.begin();
  for (size_t i = 0; i < count; ++i) {
    if (!(fds[i].revents & ~POLLOUT) || receive(*connection)) {
      ++connection;
      continue;
    }
    const bool died = connection->is_established || connection->incoming.is_bad();
    const MembershipEvent end =
        connection->timed_out
            ? MembershipEvent{MembershipEvent::kLost, connection->member, 0, 0,
                              MembershipEvent::kSilent}
            : MembershipEvent{died ? MembershipEvent::kLost : MembershipEvent::kLeft,
                              connection->member};
    const bool is_relevant = !should_ignore(*connection);
    connection = connections_.erase(connection);
    if (is_relevant) learn(end);
  }
  flush();
  for (Connection& each : connections_) {
    if ((each.is_parked = should_ignore(each))) each.outgoing = std::string();
  }
}

// The last event sent to a silent member says that it is lost, which it reads when it wakes. A
// minority does not send that, or a restored connection would exclude the majority.
void Gossip::flush() {
  for (Connection& connection : connections_) {
    const MembershipEvent* lost =
        connection.outgoing.empty() ? nullptr : find(MembershipEvent::kLost, connection.member);
    if (!lost || lost->status != MembershipEvent::kPartitioned) flush(connection);
  }
}

void Gossip::flush(Connection& connection) {
  if (connection.outgoing.empty()) return;
  const iovec all = {connection.outgoing.data(), connection.outgoing.size()};
  const ssize_t sent = send_some(connection.socket, {&all, 1});
  connection.timed_out |= sent == kStreamEnded && is_timeout(errno);
  // receive() reports the failure, after it has read what is left.
  connection.outgoing.erase(0, sent == kStreamEnded ? all.iov_len : sent);
}

// Returns false at the end of the stream.
bool Gossip::receive(Connection& connection) {
  char buffer[1024 * sizeof(MembershipEvent)];
  errno = 0;
  const ssize_t got = receive_some(connection.socket, buffer, sizeof buffer);
  connection.timed_out |= got == kStreamEnded && is_timeout(errno);
  if (got == kStreamEnded) return false;
  if (should_ignore(connection)) return true;
  if (got) connection.last_received = clock_.time();
  connection.incoming.add({buffer, static_cast<size_t>(got)});
  while (const auto frame = connection.incoming.next()) {
    const MembershipEvent& event = frame->event;
    if (event.member == connection.member &&
        (event.kind == MembershipEvent::kHeartbeat || event.kind == MembershipEvent::kLeft)) {
      connection.is_established = event.kind == MembershipEvent::kHeartbeat;
    }
    if (event.kind == MembershipEvent::kStatusQuery) {
      forward_query(event, connection.member);
    } else if (event.kind == MembershipEvent::kStatusReport) {
      send_report(event, frame->report);
    } else if (event.kind != MembershipEvent::kHeartbeat) {
      learn(event);
    }
  }
  return !connection.incoming.is_bad();
}

}  // namespace commlib
