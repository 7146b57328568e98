#include "transport/striped_transport.h"

#include <algorithm>

namespace commlib {
namespace {

// A smaller one would cost more in system calls than it gains.
constexpr size_t kLeastStripe = 32 << 10;

}  // namespace

int StripedTransport::set_streams(int count) {
  while (std::ssize(streams_) < count) streams_.push_back(open_(static_cast<int>(streams_.size())));
  used_ = count;
  return count;
}

void StripedTransport::post(Transfer& transfer, void (Transport::*start)(Transfer&)) {
  const size_t count = std::min(used_, transfer.size / kLeastStripe);
  if (count < 2 || !transfer.exact || !is_far_[transfer.peer]) {
    return (*streams_[0].*start)(transfer);
  }
  Striped& message = under_way_.emplace_front();
  message.whole = &transfer;
  message.stripes.assign(count, transfer);
  message.place = under_way_.begin();
  message.schedule_on(woken_);
  for (size_t i = 0; Transfer& stripe : message.stripes) {
    const size_t offset = transfer.size * i / count;
    stripe.data += offset;
    stripe.size = transfer.size * (i + 1) / count - offset;
    (*streams_[i++].*start)(stripe);
  }
  review(message);
}

void StripedTransport::review(Striped& message) {
  const auto unfinished = std::ranges::find(message.stripes, false, &Transfer::done);
  if (unfinished == message.stripes.end()) {
    message.whole->finish();
    under_way_.erase(message.place);
    return;
  }
  unfinished->waiter = &message;
  message.set_running();
  message.park();
}

bool StripedTransport::progress() {
  bool moved = false;
  for (const auto& stream : streams_) moved |= stream->progress();
  for (; !woken_.empty(); moved = true) review(static_cast<Striped&>(*woken_.pop()));
  return moved;
}

void StripedTransport::add_poll_fds(std::vector<pollfd>& sockets) {
  for (const auto& stream : streams_) stream->add_poll_fds(sockets);
}

// A stream is found disconnected only by a receive that it can no longer satisfy.
Reach StripedTransport::reach(int peer) const {
  Reach worst = Reach::kUnknown;
  for (const auto& stream : streams_) worst = std::max(worst, stream->reach(peer));
  return worst;
}

bool StripedTransport::wind_down() {
  bool delivered = true;
  for (const auto& stream : streams_) delivered &= stream->wind_down();
  return delivered;
}

void StripedTransport::abandon() {
  for (const auto& stream : streams_) stream->abandon();
  woken_.clear();
  under_way_.clear();
}

}  // namespace commlib
