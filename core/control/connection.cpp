#include "control/connection.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <array>

namespace commlib {

void Connection::open() {
  tls_.start_traffic();
  is_encrypted_ = tls_.is_encrypted();
}

ssize_t Connection::write(std::span<const iovec> pieces) {
  const std::lock_guard lock(lock_);
  if (is_encrypted_) return write_encrypted(pieces);
  size_t taken = 0;
  return tls_.send(pieces, taken) > COMMLIB_TLS_PENDING ? kStreamEnded : ssize_t(taken);
}

// It goes on until the socket is full, as a plain send does.
ssize_t Connection::write_encrypted(std::span<const iovec> pieces) {
  std::array<iovec, 4> first;
  const std::span rest = std::span(first).first(std::min(pieces.size(), first.size()));
  std::copy_n(pieces.begin(), rest.size(), rest.begin());
  needs_padding_ = true;
  is_idle_ = false;
  size_t written = 0;
  TlsSession::Result result = tls_.flush();
  while (result == COMMLIB_TLS_OK) {
    written += uncounted_;
    size_t left = 0;
    for (iovec& piece : rest) {
      const size_t skipped = std::min(piece.iov_len, uncounted_);
      piece = {static_cast<char*>(piece.iov_base) + skipped, piece.iov_len - skipped};
      uncounted_ -= skipped;
      left += piece.iov_len;
    }
    if (!left) break;
    result = tls_.send(rest, uncounted_);
    if (result == COMMLIB_TLS_OK && tls_.has_unsent()) result = COMMLIB_TLS_PENDING;
  }
  return written || result <= COMMLIB_TLS_PENDING ? ssize_t(written) : kStreamEnded;
}

ssize_t Connection::read(void* to, size_t size) {
  if (!is_encrypted_) return receive_some(socket_, to, size);
  const std::lock_guard lock(lock_);
  size_t received = 0;
  const TlsSession::Result result = tls_.receive(to, size, received);
  if (result == COMMLIB_TLS_CORRUPTED && !is_corrupted_.exchange(true) && on_corruption_) {
    on_corruption_();
  }
  return result <= COMMLIB_TLS_PENDING ? ssize_t(received) : kStreamEnded;
}

bool Connection::has_read_ahead() const {
  const std::lock_guard lock(lock_);
  return tls_.has_read_ahead();
}

uint64_t Connection::bytes_sent() const {
  const std::lock_guard lock(lock_);
  return tls_.bytes_sent();
}

uint64_t Connection::bytes_delivered() const {
  const std::lock_guard lock(lock_);
  int unacknowledged = 0;
  ioctl(socket_.get(), SIOCOUTQ, &unacknowledged);
  return tls_.bytes_sent() - std::min<uint64_t>(unacknowledged, tls_.bytes_sent());
}

// Returns whether nothing is left to send.
bool Connection::try_padding() {
  if (needs_padding_ && tls_.pad() != COMMLIB_TLS_PENDING) needs_padding_ = false;
  return tls_.flush() != COMMLIB_TLS_PENDING;
}

void Connection::pad() {
  const std::lock_guard lock(lock_);
  try_padding();
}

void Connection::pad_if_idle() {
  const std::unique_lock lock(lock_, std::try_to_lock);
  if (lock && std::exchange(is_idle_, true)) try_padding();
}

// Only what was counted as written has to arrive, so padding for which there is no room is left.
bool Connection::wind_down() {
  if (is_corrupted_) return true;
  pad();
  return commlib::wind_down(socket_);
}

}  // namespace commlib
