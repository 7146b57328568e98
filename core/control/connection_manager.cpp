#include "control/connection_manager.h"

#include <algorithm>
#include <cerrno>
#include <cmath>

namespace commlib {
namespace {

// Limits on connections that are not authenticated yet. A member that is dropped retries.
constexpr int kMaxUnauthenticated = 256;
constexpr Seconds kHandshakeTimeout = 10;
// The delay before a retry doubles from this, up to the heartbeat interval.
constexpr Seconds kFirstPause = 0.005;
// How long the process may be out of descriptors before that is a failure.
constexpr Seconds kMaxFdShortage = 5;
// Until the peer has proved the key, a handshake that fails authentication has done no harm, and is
// tried again. This many make it an error.
constexpr int kMaxCorruptedAttempts = 3;
// A connection is padded once nothing has been written to it for between one and two of these.
constexpr Seconds kPaddingInterval = 1;
// The channels of some hundred communicators. A connection for an older one is kept until the node
// ends.
constexpr size_t kMaxForgotten = 4096;

// A preamble has some hundred bytes, and a new socket has room for many thousand.
void send_preamble(Connection& connection, std::string& preamble) {
  const iovec whole = {preamble.data(), preamble.size()};
  if (connection.write({&whole, 1}) != std::ssize(preamble)) {
    shutdown(connection.socket().get(), SHUT_WR);
  }
}

}  // namespace

ConnectionManager::ConnectionManager(const JobInfo& job, LivenessClock& clock, Callbacks callbacks)
    : job_(job),
      clock_(clock),
      callbacks_(std::move(callbacks)),
      memory_links_({.dial = std::bind_front(&ConnectionManager::dial_for_memory, this),
                     .received = std::bind_front(&ConnectionManager::on_memory, this)}) {}

void ConnectionManager::dial(int member, Purpose purpose, uint64_t channel) {
  if (purpose == Purpose::kData && !claimed_.emplace(channel, member).second) return;
  try_connect({{channel, purpose, job_.me, member}, clock_.time(), 0});
}

void ConnectionManager::send_memory(int member, uint64_t channel, Fd memory) {
  memory_links_.send(member, channel, std::move(memory));
}

void ConnectionManager::dial_for_memory(int member, bool is_retry) {
  const Retry attempt = {{0, Purpose::kMemory, job_.me, member}, clock_.time(), 0};
  is_retry ? retry_later(attempt, 0) : try_connect(attempt);
}

void ConnectionManager::on_memory(int member, uint64_t channel, Fd memory) {
  if (std::ranges::count(forgotten_, channel)) return;
  delivered_memory_[{channel, member}] = std::move(memory);
  callbacks_.delivered();
}

void ConnectionManager::try_connect(Retry attempt) {
  Fd socket = connect_to(job_.members[attempt.dial.to].address);
  if (const int error = errno; !socket) return retry_later(attempt, error);
  pending_.push_back({Handshake(std::move(socket), job_, attempt.dial), attempt.since,
                      attempt.attempts, attempt.corrupted_attempts});
}

// A full backlog, a dropped handshake or a missing route says nothing about the member, and only
// the heartbeat timeout ends those. A refusal does. But only control connections report it, since
// they can tell a death from a firewall.
void ConnectionManager::retry_later(Retry attempt, int error) {
  if (error == ECONNREFUSED && attempt.dial.purpose == Purpose::kControl) {
    return callbacks_.unreachable(attempt.dial.to);
  }
  const Seconds pause =
      std::min(std::ldexp(kFirstPause, attempt.attempts++), clock_.heartbeat_interval);
  retries_.emplace(clock_.time() + pause, attempt);
}

void ConnectionManager::cancel_retries(const std::function<bool(int member)>& is_unreachable) {
  std::erase_if(retries_, [&](const auto& retry) { return is_unreachable(retry.second.dial.to); });
}

void ConnectionManager::add_silences(Silences& silences) const {
  for (const auto& [due, retry] : retries_) silences.note(retry.dial.to, retry.since);
  for (const Pending& pending : pending_) {
    if (pending.handshake.is_initiator()) silences.note(pending.handshake.dial().to, pending.since);
  }
}

void ConnectionManager::pad_idle_connections() {
  if (clock_.time() < padded_ + kPaddingInterval - clock_.heartbeat_interval / 2) return;
  padded_ = clock_.time();
  std::erase_if(encrypted_, [](const std::weak_ptr<Connection>& each) {
    const ConnectionPtr connection = each.lock();
    if (connection) connection->pad_if_idle();
    return !connection;
  });
}

Seconds ConnectionManager::next_timeout() const {
  const Seconds limit = memory_links_.has_backlog()    ? kFirstPause
                        : out_of_fds_since_ < kForever ? 0.2
                                                       : kForever;
  return retries_.empty() ? limit : std::min(limit, retries_.begin()->first - clock_.time());
}

void ConnectionManager::set_preamble(uint64_t channel, std::string preamble) {
  for (const auto& [key, connection] : delivered_) {
    if (key.first == channel) send_preamble(*connection, preamble);
  }
  preambles_[channel] = std::move(preamble);
}

ConnectionPtr ConnectionManager::take(int member, uint64_t channel) {
  auto entry = delivered_.extract({channel, member});
  return entry ? std::move(entry.mapped()) : nullptr;
}

Fd ConnectionManager::take_memory(int member, uint64_t channel) {
  auto entry = delivered_memory_.extract({channel, member});
  return entry ? std::move(entry.mapped()) : Fd();
}

std::map<int, ConnectionPtr> ConnectionManager::take_all(uint64_t channel) {
  std::map<int, ConnectionPtr> taken;
  auto entry = delivered_.lower_bound({channel, 0});
  for (; entry != delivered_.end() && entry->first.first == channel;
       entry = delivered_.erase(entry)) {
    taken[entry->first.second] = std::move(entry->second);
  }
  return taken;
}

void ConnectionManager::forget(uint64_t channel) {
  if (forgotten_.size() == kMaxForgotten) forgotten_.pop_front();
  forgotten_.push_back(channel);
  preambles_.erase(channel);
  memory_links_.forget(channel);
  std::erase_if(claimed_, [&](const Key& key) { return key.first == channel; });
  const auto is_for_channel = [&](const auto& entry) { return entry.first.first == channel; };
  std::erase_if(delivered_, is_for_channel);
  std::erase_if(delivered_memory_, is_for_channel);
}

void ConnectionManager::add_poll_fds(std::vector<pollfd>& fds) const {
  const short events = out_of_fds_since_ < kForever ? 0 : POLLIN;
  for (const Fd& listener : job_.listeners) fds.push_back({listener.get(), events, 0});
  memory_links_.add_poll_fds(fds);
  for (const Pending& pending : pending_) fds.push_back(pending.handshake.poll_fd());
}

void ConnectionManager::handle(const pollfd* fds, size_t count) {
  const Seconds moment = clock_.time();
  const size_t first_pending =
      job_.listeners.size() + memory_links_.handle(fds + job_.listeners.size());
  // Only this function removes entries, so those that were watched are still the first.
  auto pending = pending_.begin();
  for (size_t i = first_pending; i < count; ++i) {
    const bool late =
        !pending->handshake.is_initiator() && moment > pending->since + kHandshakeTimeout;
    const bool over = (fds[i].revents && advance(*pending)) || late;
    pending = over ? pending_.erase(pending) : std::next(pending);
  }
  for (size_t i = 0; i < job_.listeners.size(); ++i) {
    if (fds[i].revents || out_of_fds_since_ < kForever) accept(job_.listeners[i]);
  }
  while (!retries_.empty() && retries_.begin()->first <= moment) {
    try_connect(retries_.extract(retries_.begin()).mapped());
  }
}

void ConnectionManager::accept(const Fd& listener) {
  Fd socket = accept_from(listener);
  const bool out_of_fds = !socket && (errno == EMFILE || errno == ENFILE);
  out_of_fds_since_ = out_of_fds ? std::min(out_of_fds_since_, clock_.time()) : kForever;
  if (clock_.time() > out_of_fds_since_ + kMaxFdShortage) throw_errno("accept a connection");
  if (!socket) return;
  const auto answering = [](const Pending& pending) { return !pending.handshake.is_initiator(); };
  if (std::ranges::count_if(pending_, answering) >= kMaxUnauthenticated) {
    pending_.erase(std::ranges::find_if(pending_, answering));
  }
  pending_.push_back({Handshake(std::move(socket), job_), clock_.time(), 0});
}

bool ConnectionManager::is_valid(const Dial& dial) const {
  return dial.purpose <= Purpose::kMemory && dial.from >= 0 &&
         dial.from < std::ssize(job_.members) && dial.from != job_.me;
}

// Only the initiator knows who the peer is. A responder's TLS alert tells it of bad bytes there.
void ConnectionManager::on_failed_dial(Pending& pending, Handshake::State state) {
  Handshake& handshake = pending.handshake;
  if (state == Handshake::State::kCorrupted &&
      (handshake.has_proved_key() || ++pending.corrupted_attempts == kMaxCorruptedAttempts)) {
    return callbacks_.corrupted(handshake.dial().to);
  }
  retry_later({handshake.dial(), pending.since, pending.attempts, pending.corrupted_attempts},
              handshake.error());
}

// Returns whether the handshake is over.
bool ConnectionManager::advance(Pending& pending) {
  Handshake& handshake = pending.handshake;
  const Handshake::State state = handshake.advance();
  const Dial dial = handshake.dial();
  const bool has_failed =
      state == Handshake::State::kFailed || state == Handshake::State::kCorrupted;
  if (has_failed && handshake.is_initiator()) on_failed_dial(pending, state);
  if (state != Handshake::State::kAuthenticated) return state != Handshake::State::kWaiting;

  const int peer = handshake.is_initiator() ? dial.to : dial.from;
  const Key key = {dial.channel, peer};
  if (!handshake.is_initiator()) {
    if (!is_valid(dial)) return true;
    // When two members dial each other at once, the lower member's connection wins.
    const bool crossed = dial.purpose == Purpose::kData && claimed_.contains(key);
    const bool accepted = !crossed || peer < job_.me;
    if (!handshake.send_decision(accepted) || !accepted) return true;
  }
  ConnectionPtr& connection = handshake.connection();
  if (connection->is_encrypted()) encrypted_.push_back(connection);
  if (dial.purpose == Purpose::kControl) {
    callbacks_.control_connection(peer, std::move(connection));
  } else if (dial.purpose == Purpose::kMemory && handshake.is_initiator()) {
    memory_links_.add_outgoing(peer, std::move(connection));
  } else if (dial.purpose == Purpose::kMemory) {
    memory_links_.add_incoming(peer, std::move(connection));
  } else if (!std::ranges::count(forgotten_, dial.channel)) {
    claimed_.insert(key);
    callbacks_.data_connection(peer, *connection);
    if (preambles_.contains(dial.channel)) send_preamble(*connection, preambles_[dial.channel]);
    delivered_[key] = std::move(connection);
    callbacks_.delivered();
  }
  return true;
}

}  // namespace commlib
