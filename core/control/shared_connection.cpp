#include "control/shared_connection.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "control/socket.h"

namespace commlib {
namespace {

// The most data in one frame, which is what a stream can put ahead of the others.
constexpr size_t kMaxFrame = 256 << 10;
// What is read from the socket at a time, on the reader's stack.
constexpr size_t kReadSize = 64 << 10;

}  // namespace

SharedConnection::~SharedConnection() {
  if (connection_) connection_->pad();
}

void SharedConnection::attach(ConnectionPtr connection) {
  const std::lock_guard lock(mutex_);
  if (connection_) return;
  connection_ = std::move(connection);
  eventfd_write(wakeup_.get(), 1);
}

pollfd SharedConnection::poll_fd() const {
  const std::lock_guard lock(mutex_);
  const int events = backlog_.empty() ? POLLIN : POLLIN | POLLOUT;
  return {ended_ || !connection_ ? -1 : connection_->socket().get(), static_cast<short>(events), 0};
}

void SharedConnection::progress() {
  const std::lock_guard lock(mutex_);
  flush();
  receive();
}

void SharedConnection::open(uint64_t channel, const Notifier& notifier) {
  const std::lock_guard lock(mutex_);
  // A peer that has closed the channel without ever using it answers with kClose.
  send({channel, kOpen, 0});
  streams_[channel].notifier = &notifier;
}

void SharedConnection::close(uint64_t channel) {
  const std::lock_guard lock(mutex_);
  if (streams_.erase(channel)) send({channel, kClose, 0});
}

size_t SharedConnection::write(uint64_t channel, std::span<const iovec> pieces) {
  const std::lock_guard lock(mutex_);
  Stream& stream = streams_.at(channel);
  if (!stream.unreported) {
    if (unwritable_ || stream.peer_has_closed) return 0;
    std::vector<iovec> data(pieces.begin(), pieces.end());
    const size_t room = std::min(stream.credit, kMaxFrame);
    size_t size = 0;
    for (iovec& piece : data) size += piece.iov_len = std::min(piece.iov_len, room - size);
    if (!size) return 0;
    send({channel, kData, static_cast<uint32_t>(size)}, data);
    stream.credit -= stream.unreported = size;
    stream.written_to = queued_;
  }
  if (sent_ < stream.written_to) return 0;
  stream.sent_to = connection_->bytes_sent();
  return std::exchange(stream.unreported, 0);
}

size_t SharedConnection::read(uint64_t channel, std::byte* to, size_t size) {
  const std::lock_guard lock(mutex_);
  Stream& stream = streams_.at(channel);
  if (stream.incoming.empty()) receive();
  if (stream.incoming.empty()) return 0;
  const std::string& first = stream.incoming.front();
  size = first.copy(reinterpret_cast<char*>(to), size, stream.consumed);
  if ((stream.consumed += size) == first.size()) {
    stream.incoming.pop_front();
    stream.consumed = 0;
  }
  if ((stream.owed += size) >= kWindow / 4) {
    send({channel, kCredit, static_cast<uint32_t>(stream.owed)});
    stream.held -= std::exchange(stream.owed, 0);
  }
  return size;
}

SharedConnection::State SharedConnection::state(uint64_t channel) const {
  const std::lock_guard lock(mutex_);
  if (!connection_) return State::kConnecting;
  // The control thread reports that, and the end must not be taken for the peer's.
  if (connection_->is_corrupted()) return State::kOpen;
  const Stream& stream = streams_.at(channel);
  return (ended_ || stream.peer_has_closed) && stream.incoming.empty() ? State::kEnded
                                                                       : State::kOpen;
}

bool SharedConnection::is_delivered(uint64_t channel) const {
  const std::lock_guard lock(mutex_);
  const Stream& stream = streams_.at(channel);
  if (!connection_ || unwritable_ || stream.peer_has_closed) return true;
  return connection_->bytes_delivered() >= stream.sent_to;
}

// A frame that is lost or cut short would damage all streams, so the connection then ends.
void SharedConnection::send(const Header& header, std::span<const iovec> data) try {
  std::vector<iovec> pieces = {{const_cast<Header*>(&header), sizeof header}};
  pieces.insert(pieces.end(), data.begin(), data.end());
  size_t skipped = backlog_.empty() ? send_now(pieces) : 0;
  std::string rest;
  for (const auto& [start, size] : pieces) {
    queued_ += size;
    const size_t taken = std::min(size, skipped);
    skipped -= taken;
    if (taken < size) rest.append(static_cast<const char*>(start) + taken, size - taken);
  }
  if (rest.empty() || unwritable_) return;
  if (backlog_.empty()) eventfd_write(wakeup_.get(), 1);
  backlog_.push_back({header.channel, std::move(rest)});
} catch (const std::bad_alloc&) {
  end();
}

size_t SharedConnection::send_now(std::span<const iovec> pieces) {
  if (!connection_ || unwritable_) return 0;
  const ssize_t sent = connection_->write(pieces);
  // receive() reports the end, after it has read what is left.
  if ((unwritable_ = sent == kStreamEnded)) return 0;
  sent_ += sent;
  return sent;
}

void SharedConnection::flush() {
  for (; !backlog_.empty() && !unwritable_; backlog_.pop_front()) {
    auto& [channel, bytes] = backlog_.front();
    const iovec all = {bytes.data(), bytes.size()};
    if (!bytes.erase(0, send_now({&all, 1})).empty()) break;
    if (const auto stream = streams_.find(channel); stream != streams_.end())
      stream->second.notify();
  }
  if (unwritable_) backlog_.clear();
}

void SharedConnection::receive() try {
  if (!connection_ || ended_) return;
  char buffer[kReadSize];
  ssize_t got = 0;
  do {
    got = connection_->read(buffer, sizeof buffer);
    if (got == kStreamEnded || !parse({buffer, static_cast<size_t>(got)})) return end();
  } while (got && connection_->has_read_ahead());
} catch (const std::bad_alloc&) {
  end();
}

// Returns false if the peer breaks the protocol.
bool SharedConnection::parse(std::string_view bytes) {
  while (!bytes.empty()) {
    if (data_left_) {
      const std::string_view data = bytes.substr(0, data_left_);
      bytes.remove_prefix(data.size());
      data_left_ -= data.size();
      if (const auto stream = streams_.find(header_.channel); stream != streams_.end()) {
        stream->second.incoming.emplace_back(data);
        stream->second.notify();
      }
      continue;
    }
    const size_t copied = bytes.copy(reinterpret_cast<char*>(&header_) + header_bytes_,
                                     sizeof header_ - header_bytes_);
    bytes.remove_prefix(copied);
    header_bytes_ = (header_bytes_ + copied) % sizeof header_;
    if (!header_bytes_ && !on_header()) return false;
  }
  return true;
}

bool SharedConnection::on_header() {
  const auto [channel, kind, size] = header_;
  if (kind > kClose) return false;
  if (kind == kData) data_left_ = size;
  if (!streams_.contains(channel) && (kind != kOpen || forgotten_.contains(channel))) {
    if (kind == kOpen) send({channel, kClose, 0});
    return true;
  }
  // Its communicator may be yet to be made here.
  Stream& stream = streams_[channel];
  if (kind == kData) return (stream.held += size) <= kWindow;
  if (kind == kCredit && (stream.credit += size) > kWindow) return false;
  stream.peer_has_closed |= kind == kClose;
  stream.notify();
  return true;
}

// The socket stays open, since the thread may be polling its descriptor.
void SharedConnection::end() {
  ended_ = unwritable_ = true;
  if (connection_) shutdown(connection_->socket().get(), SHUT_RDWR);
  backlog_.clear();
  for (const auto& [channel, stream] : streams_) stream.notify();
}

}  // namespace commlib
