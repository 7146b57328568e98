#include "transport/channel.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace commlib {
namespace {

// An accepted offer's data comes under this tag, joined with its ticket.
constexpr uint64_t kAccepted = uint64_t{1} << 63;
// Charged for each message. With it, a ring's padding stays well below the size of the window.
constexpr size_t kOverhead = 64;

void require(bool condition) {
  if (!condition) throw Error{COMMLIB_FAILED, "a peer sent a message that breaks the protocol"};
}

}  // namespace

void Channel::send(Transfer& transfer) {
  ++unfinished_;
  const size_t cost = kOverhead + transfer.size;
  if (!transfer.expected && cost > credit_) drain(false);  // credit may be waiting
  if (transfer.expected) {
    enqueue({kExpected, 0, transfer.tag, transfer.size, 0}, &transfer);
  } else if (cost <= credit_) {
    credit_ -= cost;
    enqueue({kEager, 0, transfer.tag, transfer.size, 0}, &transfer);
  } else {
    enqueue({kOffer, 0, transfer.tag, transfer.size, ++tickets_});
    transfer.tag = tickets_;
    offered_.push(transfer);
  }
  flush();
}

void Channel::receive(Transfer& transfer) {
  ++unfinished_;
  const std::unique_ptr<Early> early = early_.take(transfer.tag);
  if (!early) return posted_.push(transfer);
  match(transfer, early->header, early->data.data());
  flush();
}

bool Channel::cancel(Transfer& transfer) {
  if (transfer.tag & kAccepted || !posted_.remove(transfer)) return false;
  --unfinished_;
  return true;
}

std::optional<Arrival> Channel::find(uint64_t tag) const {
  const Arrival* first = early_.find(tag);
  return first ? std::optional(*first) : std::nullopt;
}

// For an offer, or an eager message that has arrived whole. Null `data` is in place already.
void Channel::match(Transfer& transfer, const Header& header, const std::byte* data) {
  require(header.size <= transfer.size);
  if (header.kind == kOffer) {
    transfer.tag = kAccepted | header.ticket;
    posted_.push(transfer);
    return enqueue({kAccept, 0, 0, 0, header.ticket});
  }
  if (data) std::copy_n(data, header.size, transfer.make_room(header.size));
  transfer.size = header.size;
  finish(transfer);
  if (header.kind != kEager) return;
  owed_ += kOverhead + header.size;
  if (owed_ >= window_ / 4) enqueue({kCredit, 0, 0, 0, 0});
}

void Channel::finish(Transfer& transfer) {
  transfer.finish();
  --unfinished_;
}

void Channel::enqueue(Header header, Transfer* transfer) {
  spent_ -= owed_;
  header.credit = static_cast<uint32_t>(std::exchange(owed_, 0));
  outgoing_.push_back({header, transfer});
}

bool Channel::progress() {
  const bool drained = drain(true);
  return flush() || drained;
}

bool Channel::flush() {
  bool moved = false;
  while (first_outgoing_ < outgoing_.size()) {
    Frame& frame = outgoing_[first_outgoing_];
    const size_t size = frame.transfer ? frame.header.size : 0;
    const size_t of_header = std::min(sent_, sizeof(Header)), of_data = sent_ - of_header;
    const iovec pieces[] = {
        {reinterpret_cast<std::byte*>(&frame.header) + of_header, sizeof(Header) - of_header},
        {size ? frame.transfer->data + of_data : nullptr, size - of_data}};
    const size_t written = link_->write(pieces);
    if (!written) return moved;
    moved = true;
    if ((sent_ += written) < sizeof(Header) + size) continue;
    if (frame.transfer) finish(*frame.transfer);
    sent_ = 0;
    if (++first_outgoing_ * 2 >= outgoing_.size()) {
      outgoing_.erase(outgoing_.begin(), outgoing_.begin() + std::exchange(first_outgoing_, 0));
    }
  }
  return moved;
}

// With `may_pause`, it stops at a message with no receive if it has just finished another. That
// one's owner may be about to post the receive, which saves a copy.
bool Channel::drain(bool may_pause) {
  bool moved = false, pauses = false;
  const auto fill = [&](std::byte* to, size_t& have, size_t size) {
    while (have < size) {
      const size_t got = link_->read(to + have, size - have);
      if (!got) return false;
      have += got;
      moved = true;
    }
    return true;
  };
  while (is_busy()) {
    if (!fill(reinterpret_cast<std::byte*>(&header_), header_bytes_, sizeof(Header))) break;
    if (!routed_ && !(routed_ = route(!pauses))) break;
    const bool has_data = header_.kind == kEager || header_.kind == kExpected;
    if (has_data && !fill(target_ ? target_->data : spare_->data.data(), data_bytes_, header_.size))
      break;
    if (target_) {
      match(*std::exchange(target_, nullptr), header_, nullptr);
      pauses = may_pause;
    } else if (header_.kind == kEager || header_.kind == kOffer) {
      // Its receive may have been posted while its data was coming.
      if (Transfer* late = posted_.pop(header_.tag)) {
        match(*late, header_, spare_->data.data());
        spare_.reset();
      } else {
        early_.add(std::move(spare_));
        if (observer_ && is_envelope(header_.tag)) observer_->on_arrival(peer_, header_.tag);
      }
    }
    header_bytes_ = data_bytes_ = 0;
    routed_ = false;
    moved = true;
  }
  return moved;
}

// Acts on the header that has come, and finds the place for its data. False: there is none yet.
bool Channel::route(bool keeps_early) {
  require(header_.kind <= kCredit);
  credit_ += std::exchange(header_.credit, 0);
  require(credit_ <= window_);
  if (header_.kind == kCredit) return true;
  if (header_.kind == kAccept) {
    Transfer* offer = offered_.pop(header_.ticket);
    require(offer);
    enqueue({kExpected, 0, kAccepted | header_.ticket, offer->size, 0}, offer);
    return true;
  }
  target_ = posted_.pop(header_.tag);
  if (!target_ && (header_.kind == kExpected || !keeps_early)) return false;
  if (header_.kind == kEager) {
    require(header_.size <= window_ && (spent_ += kOverhead + header_.size) <= window_);
  }
  if (target_) {
    require(header_.size <= target_->size);
    if (header_.kind != kOffer) target_->make_room(header_.size);
  } else {
    spare_ = std::make_unique<Early>(header_, ++arrivals_);
    if (header_.kind == kEager) spare_->data.reset(header_.size);
  }
  return true;
}

void Channel::add_poll_fds(std::vector<pollfd>& sockets) const {
  const bool held_up = header_bytes_ == sizeof(Header) && !routed_;
  link_->add_poll_fds(sockets, !held_up, !outgoing_.empty());
}

}  // namespace commlib
