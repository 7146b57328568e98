#include "control/status_server.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/text.h"

namespace commlib {
namespace {

// status/protocol.py has these two as well.
constexpr std::string_view kQueryMagic = "commlib?";
constexpr uint32_t kStatusVersion = 1;

constexpr size_t kMaxClients = 16;
constexpr Seconds kQueryTimeout = 10;

// An abstract socket has no permissions, so anyone on the host can connect to it.
bool is_own_user(const Fd& socket) {
  ucred peer = {};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

}  // namespace

void StatusServer::open() {
  Address address = Address::local(cat("status-", geteuid(), "-", job_name(job_.id), "-", job_.me));
  listener_ = listen_at(address);
}

void StatusServer::add_poll_fds(std::vector<pollfd>& fds) const {
  fds.push_back({now() < paused_until_ ? -1 : listener_.get(), POLLIN, 0});
  for (const Client& client : clients_) {
    const int events = client.outgoing.empty() ? POLLIN : POLLIN | POLLOUT;
    fds.push_back({client.socket.get(), static_cast<short>(events), 0});
  }
}

void StatusServer::handle(const pollfd* fds, size_t count) {
  auto client = clients_.begin();
  for (size_t i = 1; i < count; ++i) {
    client = serve(*client, fds[i].revents) ? std::next(client) : clients_.erase(client);
  }
  if (fds[0].revents) accept_client();
}

void StatusServer::accept_client() {
  Fd socket = accept_from(listener_);
  if (!socket && errno != EAGAIN) paused_until_ = now() + 1;
  if (!socket || !is_own_user(socket)) return;
  if (clients_.size() == kMaxClients) clients_.pop_front();
  clients_.push_back({std::move(socket), now() + kQueryTimeout});
}

// Returns whether to keep the connection.
bool StatusServer::serve(Client& client, short events) {
  Query& query = client.query;
  const bool is_late = !client.query_id && now() >= client.deadline;
  if (events & ~POLLOUT || is_late) {
    if (client.query_id) return false;  // it has closed, or sent more than one query
    const ssize_t got =
        receive_some(client.socket, reinterpret_cast<char*>(&query) + client.received,
                     sizeof query - client.received);
    if (got == kStreamEnded) return false;
    if ((client.received += got) == sizeof query && !answer(client)) return false;
  }
  if (client.outgoing.empty()) return client.query_id || !is_late;
  const iovec all = {client.outgoing.data(), client.outgoing.size()};
  const ssize_t sent = send_some(client.socket, {&all, 1});
  if (sent > 0) client.outgoing.erase(0, sent);
  return sent != kStreamEnded;
}

// Returns whether the query is valid. A client of another version finds ours in the first line.
bool StatusServer::answer(Client& client) {
  const Query& query = client.query;
  const std::string_view magic(query.magic, sizeof query.magic);
  if (magic != kQueryMagic) return false;
  client.outgoing = overview();
  client.query_id = ++last_query_id_;
  if (query.version == kStatusVersion) gossip_.query_all(client.query_id, query.depth);
  return true;
}

void StatusServer::deliver(uint64_t query_id, int member, std::string_view report) {
  const auto client = std::ranges::find(clients_, query_id, &Client::query_id);
  if (!query_id || client == clients_.end()) return;
  client->outgoing += cat(R"({"member":)", member, R"(,"communicators":)", report, "}\n");
}

std::string StatusServer::overview() const {
  std::string members;
  for (int m = 0; m < std::ssize(job_.members); ++m) {
    const char* departure = gossip_.find(MembershipEvent::kLost, m)   ? R"("lost")"
                            : gossip_.find(MembershipEvent::kLeft, m) ? R"("left")"
                                                                      : "null";
    members += cat(m ? "," : "", R"({"host":")", job_.members[m].host_name, R"(","pid":)",
                   job_.members[m].pid, R"(,"fate":)", departure, "}");
  }
  return cat(R"({"version":)", kStatusVersion, R"(,"member":)", job_.me, R"(,"members":[)", members,
             "]}\n");
}

}  // namespace commlib
