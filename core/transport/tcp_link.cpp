#include "transport/tcp_link.h"

#include <algorithm>
#include <cstring>

namespace commlib {

TcpLink::TcpLink(Node& node, int member, uint64_t channel)
    : node_(node), member_(member), channel_(channel) {
  node_.dial(member_, Purpose::kData, channel_);
}

Reach TcpLink::reach() const {
  if (!connection_) return Reach::kUnknown;
  // The control thread reports a corrupted one, whose end must not be taken for the peer's.
  return ended_ && !connection_->is_corrupted() ? Reach::kDisconnected : Reach::kOpen;
}

bool TcpLink::is_connected() {
  if (!connection_) connection_ = node_.take(member_, channel_);
  return connection_ != nullptr;
}

size_t TcpLink::write(std::span<const iovec> pieces) {
  if (unwritable_ || !is_connected()) return 0;
  const ssize_t sent = connection_->write(pieces);
  unwritable_ = sent == kStreamEnded;
  return unwritable_ ? 0 : sent;
}

size_t TcpLink::receive(std::byte* to, size_t size) {
  if (ended_ || !is_connected()) return 0;
  const ssize_t got = connection_->read(to, size);
  ended_ = got == kStreamEnded;
  return ended_ ? 0 : got;
}

size_t TcpLink::read(std::byte* to, size_t size) {
  if (unread_.empty()) {
    if (size >= sizeof ahead_) return receive(to, size);
    unread_ = {ahead_, receive(ahead_, sizeof ahead_)};
  }
  size = std::min(size, unread_.size());
  std::memcpy(to, unread_.data(), size);
  unread_ = unread_.subspan(size);
  return size;
}

void TcpLink::add_poll_fds(std::vector<pollfd>& sockets, bool reading, bool writing) const {
  // A dead socket is always ready, and watching it would turn the sleep into a spin.
  const int events = (reading && !ended_ ? POLLIN : 0) | (writing && !unwritable_ ? POLLOUT : 0);
  if (connection_ && events) {
    sockets.push_back({connection_->socket().get(), static_cast<short>(events), 0});
  }
}

}  // namespace commlib
