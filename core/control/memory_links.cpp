#include "control/memory_links.h"

#include <algorithm>
#include <cerrno>

#include "base/error.h"

namespace commlib {

void MemoryLinks::send(int member, uint64_t channel, Fd memory) {
  const auto [link, is_new] = outgoing_.try_emplace(member);
  link->second.unsent.emplace_back(channel, std::move(memory));
  is_new ? callbacks_.dial(member, false) : flush(member, link->second);
}

void MemoryLinks::forget(uint64_t channel) {
  for (auto& [member, link] : outgoing_) {
    std::erase_if(link.unsent, [&](const auto& each) { return each.first == channel; });
  }
}

void MemoryLinks::add_outgoing(int member, ConnectionPtr connection) {
  outgoing_[member].connection = std::move(connection);
  flush(member, outgoing_[member]);
}

void MemoryLinks::add_incoming(int member, ConnectionPtr connection) {
  incoming_.push_back({member, std::move(connection)});
}

// A message is the number of a channel, with the descriptor attached. A Unix socket keeps it whole.
void MemoryLinks::flush(int member, Outgoing& link) {
  for (; link.connection && !link.unsent.empty(); link.unsent.pop_front()) {
    auto& [channel, memory] = link.unsent.front();
    const iovec message = {&channel, sizeof channel};
    const ssize_t sent = send_some(link.connection->socket(), {&message, 1}, &memory);
    if (!sent) return;
    if (sent != sizeof channel) {
      link.connection.reset();
      return callbacks_.dial(member, true);
    }
  }
}

// Returns false at the end of the connection.
bool MemoryLinks::receive(const Incoming& link) {
  uint64_t channel = 0;
  Fd memory;
  const ssize_t got = receive_some(link.connection->socket(), &channel, sizeof channel, &memory);
  if (got != sizeof channel) return !got;
  if (!memory) {
    errno = EMFILE;  // the only reason for which the kernel drops a descriptor
    throw_errno("receive shared memory");
  }
  callbacks_.received(link.member, channel, std::move(memory));
  return true;
}

void MemoryLinks::add_poll_fds(std::vector<pollfd>& fds) const {
  for (const Incoming& link : incoming_)
    fds.push_back({link.connection->socket().get(), POLLIN, 0});
}

size_t MemoryLinks::handle(const pollfd* fds) {
  const size_t count = incoming_.size();
  for (auto link = incoming_.begin(); link != incoming_.end(); ++fds) {
    link = !fds->revents || receive(*link) ? std::next(link) : incoming_.erase(link);
  }
  for (auto& [member, link] : outgoing_) flush(member, link);
  return count;
}

bool MemoryLinks::has_backlog() const {
  return std::ranges::any_of(outgoing_, [](const auto& each) {
    return each.second.connection && !each.second.unsent.empty();
  });
}

}  // namespace commlib
