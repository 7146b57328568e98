#include "control/gossip.h"

#include <algorithm>
#include <cerrno>

#include "base/bytes.h"
#include "control/socket.h"

namespace commlib {
namespace {

// A connection with this much unsent data takes no more reports, which would delay its events.
constexpr size_t kMaxBacklog = 16 << 20;

// After this many missing heartbeats, a neighbour is asked to pad the connection. If a record was
// given a longer length, which the heartbeats have been filling, that shows it.
constexpr double kHeartbeatsBeforePadding = 2.5;

bool is_timeout(int error) {
  return error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH;
}

}  // namespace

void Gossip::add_connection(int member, ConnectionPtr connection) {
  Neighbour& neighbour = neighbours_.emplace_back(
      Neighbour{member, std::move(connection), FrameReader(members_), clock_.time()});
  neighbour.outgoing = bytes_of(MembershipEvent{MembershipEvent::kHeartbeat, me_});
  std::map<uint64_t, const MembershipEvent*> in_order;
  for (const auto& [key, entry] : known_) in_order[entry.serial] = &entry.event;
  for (const auto& [serial, event] : in_order) neighbour.outgoing += bytes_of(*event);
  if (!should_ignore(neighbour)) flush(neighbour);
}

bool Gossip::has_connection(int member) const {
  return std::ranges::any_of(neighbours_, [&](const Neighbour& neighbour) {
    return neighbour.member == member && !neighbour.is_parked;
  });
}

Gossip::Key Gossip::key_of(const MembershipEvent& event) {
  const bool by_status =
      event.kind == MembershipEvent::kDisconnected || event.kind >= MembershipEvent::kDropped;
  return {event.group, event.kind, event.member, by_status ? event.status : 0};
}

void Gossip::broadcast(const MembershipEvent& event) {
  for (Neighbour& neighbour : neighbours_) {
    if (!neighbour.is_parked) neighbour.outgoing += bytes_of(event);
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
  for (Neighbour& neighbour : neighbours_) {
    if (should_ignore(neighbour)) continue;
    for (; !(neighbour.outgoing.empty() && neighbour.connection->wind_down()) && now() < deadline;
         flush(neighbour)) {
      poll(nullptr, 0, 1);
    }
  }
}

void Gossip::send_heartbeats() {
  for (Neighbour& neighbour : neighbours_) {
    if (!neighbour.outgoing.empty() || neighbour.is_parked) continue;
    const bool asks_for_padding = clock_.time() - neighbour.last_received >
                                  kHeartbeatsBeforePadding * clock_.heartbeat_interval;
    neighbour.outgoing =
        bytes_of(MembershipEvent{MembershipEvent::kHeartbeat, me_, 0, asks_for_padding});
  }
}

void Gossip::add_silences(Silences& silences) const {
  for (const Neighbour& neighbour : neighbours_)
    silences.note(neighbour.member, neighbour.last_received);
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
  const auto neighbour = std::ranges::find(neighbours_, route->second.member, &Neighbour::member);
  if (neighbour == neighbours_.end() || neighbour->is_parked ||
      neighbour->outgoing.size() > kMaxBacklog)
    return;
  neighbour->outgoing.append(bytes_of(header)).append(report);
}

void Gossip::add_poll_fds(std::vector<pollfd>& fds) const {
  for (const Neighbour& neighbour : neighbours_) {
    const int events = neighbour.outgoing.empty() ? POLLIN : POLLIN | POLLOUT;
    const int fd = neighbour.connection->is_corrupted() ? -1 : neighbour.connection->socket().get();
    fds.push_back({fd, static_cast<short>(events), 0});
  }
}

// An excluded member may wake, or become reachable again. It would then report all the others as
// lost, so its events are ignored.
bool Gossip::should_ignore(const Neighbour& neighbour) const {
  const MembershipEvent* lost = find(MembershipEvent::kLost, neighbour.member);
  return find(MembershipEvent::kLost, me_) || (lost && lost->status != MembershipEvent::kDied) ||
         neighbour.connection->is_corrupted();
}

void Gossip::handle(const pollfd* fds, size_t count) {
  auto neighbour = neighbours_.begin();
  for (size_t i = 0; i < count; ++i) {
    if (!(fds[i].revents & ~POLLOUT) || receive(*neighbour)) {
      ++neighbour;
      continue;
    }
    const bool died = neighbour->is_established || neighbour->incoming.is_bad();
    const MembershipEvent end =
        neighbour->timed_out
            ? MembershipEvent{MembershipEvent::kLost, neighbour->member, 0, 0,
                              MembershipEvent::kSilent}
            : MembershipEvent{died ? MembershipEvent::kLost : MembershipEvent::kLeft,
                              neighbour->member};
    const bool is_relevant = !should_ignore(*neighbour);
    neighbour = neighbours_.erase(neighbour);
    if (is_relevant) learn(end);
  }
  flush();
  for (Neighbour& each : neighbours_) {
    if ((each.is_parked = should_ignore(each))) each.outgoing = std::string();
  }
}

// The last event sent to a silent member says that it is lost, which it reads when it wakes. A
// minority does not send that, or a restored connection would exclude the majority.
void Gossip::flush() {
  for (Neighbour& neighbour : neighbours_) {
    const MembershipEvent* lost =
        neighbour.outgoing.empty() ? nullptr : find(MembershipEvent::kLost, neighbour.member);
    if (!lost || lost->status != MembershipEvent::kPartitioned) flush(neighbour);
  }
}

void Gossip::flush(Neighbour& neighbour) {
  if (neighbour.outgoing.empty()) return;
  const iovec all = {neighbour.outgoing.data(), neighbour.outgoing.size()};
  const ssize_t sent = neighbour.connection->write({&all, 1});
  neighbour.timed_out |= sent == kStreamEnded && is_timeout(errno);
  // receive() reports the failure, after it has read what is left.
  neighbour.outgoing.erase(0, sent == kStreamEnded ? all.iov_len : sent);
}

// Returns false at the end of the stream.
bool Gossip::receive(Neighbour& neighbour) {
  char buffer[1024 * sizeof(MembershipEvent)];
  do {
    const bool is_ignored = should_ignore(neighbour);
    errno = 0;
    const ssize_t got = neighbour.connection->read(buffer, sizeof buffer);
    // It stays open, as any that is ignored does.
    if (neighbour.connection->is_corrupted()) {
      if (!is_ignored) learn(link_failure(me_, neighbour.member, MembershipEvent::kCorrupted));
      return true;
    }
    neighbour.timed_out |= got == kStreamEnded && is_timeout(errno);
    if (got == kStreamEnded) return false;
    if (!got) break;
    if (!is_ignored && !parse(neighbour, {buffer, static_cast<size_t>(got)})) return false;
  } while (neighbour.connection->has_read_ahead());
  return true;
}

// Returns false if the neighbour breaks the protocol.
bool Gossip::parse(Neighbour& neighbour, std::string_view bytes) {
  neighbour.last_received = clock_.time();
  neighbour.incoming.add(bytes);
  while (const auto frame = neighbour.incoming.next()) {
    const MembershipEvent& event = frame->event;
    if (event.member == neighbour.member &&
        (event.kind == MembershipEvent::kHeartbeat || event.kind == MembershipEvent::kLeft)) {
      neighbour.is_established = event.kind == MembershipEvent::kHeartbeat;
    }
    if (event.kind == MembershipEvent::kStatusQuery) {
      forward_query(event, neighbour.member);
    } else if (event.kind == MembershipEvent::kStatusReport) {
      send_report(event, frame->report);
    } else if (event.kind != MembershipEvent::kHeartbeat) {
      learn(event);
    } else if (event.value) {
      neighbour.connection->pad();
    }
  }
  return !neighbour.incoming.is_bad();
}

}  // namespace commlib
