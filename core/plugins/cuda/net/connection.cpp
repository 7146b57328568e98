#include "connection.h"

#include <poll.h>

#include <algorithm>

namespace commlib::net {
namespace {

// From this size, encrypting a message takes longer than waking a thread.
constexpr size_t kLargeMessage = 64 << 10;
constexpr size_t kSmallestStripe = kLargeMessage / 2;
// With NCCL's low-latency protocols, a kernel reads lines of the buffer as they arrive.
constexpr size_t kStripeAlignment = 128;
constexpr int kPollMilliseconds = 100;

}  // namespace

Connection::Stream::Stream(Connection& connection, size_t index, Socket socket)
    : index(index),
      socket(std::move(socket)),
      worker([this, &connection] { connection.work(*this); }) {}

Connection::Connection(std::vector<Socket> sockets, bool is_sender, std::string link)
    : is_sender_(is_sender), link_(std::move(link)) {
  for (Socket& socket : sockets) streams_.emplace_back(*this, streams_.size(), std::move(socket));
  if (is_sender && commlib_tls_is_encrypted(streams_[0].socket.tls())) {
    ticker_.emplace([this] { pad_idle_streams(); });
  }
}

std::string Connection::describe() const {
  const bool is_encrypted = commlib_tls_is_encrypted(streams_[0].socket.tls());
  return link_ + (is_encrypted ? " is encrypted" : " is in clear") +
         "; streams: " + std::to_string(streams_.size());
}

Connection::Request* Connection::post(void* data, int size, int tag, void* region) {
  if (size < 0) throw Failure{kInternalError, link_ + " was given a negative size"};
  const uint64_t number = posted_;
  Request& request = requests_[number % kMaxRequests];
  if (request.connection) return nullptr;
  const Header header = {uint32_t(size), tag};
  request = {this, number, static_cast<char*>(data), region, header, header};
  if (is_sender_) sized_ = number + 1;
  posted_ = number + 1;
  poll_streams();
  return &request;
}

std::optional<int> Connection::test(Request& request) {
  poll_streams();
  if (request.number >= failed_at_) {
    const std::lock_guard lock(failure_mutex_);
    throw failure_;
  }
  for (const Stream& stream : streams_) {
    if (stream.done <= request.number) return {};
  }
  request.connection = nullptr;
  return request.actual.size;
}

void Connection::poll_streams() {
  for (Stream& stream : streams_) {
    if (stream.worker.is_busy()) continue;
    if (advance(stream, false) == Progress::kLargeMessage && !stream.worker.try_run()) {
      advance(stream, true);
    }
  }
}

void Connection::work(Stream& stream) {
  while (advance(stream, true) == Progress::kBlocked) {
    pollfd ready = {stream.socket.fd(), short(is_sender_ ? POLLOUT : POLLIN), 0};
    poll(&ready, 1, kPollMilliseconds);
  }
}

Connection::Progress Connection::advance(Stream& stream, bool takes_large) try {
  const std::lock_guard lock(stream.mutex);
  for (; stream.done < (stream.index ? sized_ : posted_); stream.moved = 0, ++stream.done) {
    if (stream.done >= failed_at_) return Progress::kIdle;
    Request& request = requests_[stream.done % kMaxRequests];
    // A thread does not wait for a header, since the message may be a small one.
    if (stream.done == sized_ && !receive_header(stream, request)) return Progress::kIdle;
    if (stream.index && !stripe(request, stream.index).iov_len) continue;
    if (request.actual.size >= kLargeMessage && !takes_large) return Progress::kLargeMessage;
    if (!(is_sender_ ? send(stream, request) : receive(stream, stripe(request, stream.index)))) {
      return Progress::kBlocked;
    }
  }
  return Progress::kIdle;
} catch (const Failure& failure) {
  fail(stream.done, failure);
  return Progress::kIdle;
}

iovec Connection::stripe(const Request& request, size_t stream) const {
  const size_t size = request.actual.size;
  const size_t stripes = std::clamp<size_t>(size / kSmallestStripe, 1, streams_.size());
  const size_t lines = (size + kStripeAlignment - 1) / kStripeAlignment;
  const size_t each = (lines + stripes - 1) / stripes * kStripeAlignment;
  const size_t start = std::min(stream * each, size);
  return {request.data + start, std::min(each, size - start)};
}

bool Connection::succeeded(commlib_tls_result result) const {
  if (result == COMMLIB_TLS_OK || result == COMMLIB_TLS_PENDING) return result == COMMLIB_TLS_OK;
  throw tls_failure(result, link_);
}

bool Connection::send(Stream& stream, Request& request) {
  const iovec data = stripe(request, stream.index);
  const size_t header_size = stream.index ? 0 : sizeof(Header);
  while (stream.moved < header_size + data.iov_len) {
    const size_t of_header = std::min(stream.moved, header_size);
    const size_t of_data = stream.moved - of_header;
    const iovec rest[] = {
        {reinterpret_cast<char*>(&request.actual) + of_header, header_size - of_header},
        {static_cast<char*>(data.iov_base) + of_data, data.iov_len - of_data}};
    const bool has_header = rest[0].iov_len;
    size_t taken = 0;
    if (!succeeded(
            commlib_tls_send(stream.socket.tls(), rest + !has_header, 1 + has_header, &taken))) {
      return false;
    }
    stream.moved += taken;
    stream.sent += taken;
  }
  return succeeded(commlib_tls_flush(stream.socket.tls()));
}

bool Connection::receive_header(Stream& stream, Request& request) {
  if (!receive(stream, {&request.actual, sizeof(Header)})) return false;
  const Header actual = request.actual, posted = request.posted;
  if (actual.size > posted.size) {
    throw Failure{kInvalidUsage, link_ + " brought " + std::to_string(actual.size) +
                                     " bytes for a receive of " + std::to_string(posted.size) +
                                     "; the ranks may differ in their calls or NCCL's settings"};
  }
  if (actual.tag != posted.tag) {
    throw Failure{kInvalidUsage, link_ + " brought a message with the tag " +
                                     std::to_string(actual.tag) + " for a receive with the tag " +
                                     std::to_string(posted.tag)};
  }
  stream.moved = 0;
  ++sized_;
  return true;
}

bool Connection::receive(Stream& stream, iovec into) {
  while (stream.moved < into.iov_len) {
    size_t got = 0;
    char* const to = static_cast<char*>(into.iov_base) + stream.moved;
    if (!succeeded(commlib_tls_receive(stream.socket.tls(), to, into.iov_len - stream.moved, &got)))
      return false;
    stream.moved += got;
  }
  return true;
}

// A receiver whose last record was cut short, or given a longer length, would otherwise wait for
// the rest of it. A stream that has failed shows that at its next send.
void Connection::pad_idle_streams() {
  for (Stream& stream : streams_) {
    const std::unique_lock lock(stream.mutex, std::try_to_lock);
    if (!lock || stream.moved) continue;
    const bool is_idle = std::exchange(stream.sent_at_last_tick, stream.sent) == stream.sent;
    if (is_idle && stream.sent_when_padded != stream.sent &&
        commlib_tls_pad(stream.socket.tls()) != COMMLIB_TLS_PENDING) {
      stream.sent_when_padded = stream.sent;
    }
    commlib_tls_flush(stream.socket.tls());
  }
}

void Connection::fail(uint64_t message, const Failure& failure) {
  const std::lock_guard lock(failure_mutex_);
  if (message >= failed_at_) return;
  failure_ = failure;
  failed_at_ = message;
}

void Connection::release(void* region) {
  const auto uses_it = [&](const Request& each) {
    return each.connection && each.region == region;
  };
  if (std::ranges::any_of(requests_, uses_it)) stop();
}

void Connection::stop() {
  ticker_.reset();
  fail(0, {kInternalError, link_ + " was used after its memory was released"});
  for (Stream& stream : streams_) stream.socket.shut_down();
  for (Stream& stream : streams_) stream.worker.stop();
}

}  // namespace commlib::net
