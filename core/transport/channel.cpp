#include "transport/channel.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace commlib {
namespace {

// An accepted offer's data comes under this tag, joined with its ticket.
constexpr uint64_t kAccepted = uint64_t{1} << 63;

void require(bool condition) {
  if (!condition) throw Error{COMMLIB_FAILED, "a peer sent a message that breaks the protocol"};
}

}  // namespace

void Channel::send(Transfer& transfer) {
  ++unfinished_;
  const size_t cost = sizeof(Header) + transfer.size;
  if (!transfer.expected && cost > credit_) drain();  // credit may be waiting
  if (transfer.expected) {
    enqueue({kExpected, 0, transfer.tag, transfer.size, 0}, &transfer);
  } else if (cost <= credit_) {
    credit_ -= cost;
    enqueue({kEager, 0, transfer.tag, transfer.size, 0}, &transfer);
  } else {
    offered_.push(transfer);
    enqueue({kOffer, 0, transfer.tag, transfer.size, transfer.ticket = ++tickets_});
  }
  flush();
}

void Channel::receive(Transfer& transfer) {
  ++unfinished_;
  const auto early = std::ranges::find(early_, transfer.tag,
                                       [](const Early& message) { return message.header.tag; });
  if (early == early_.end()) return posted_.push(transfer);
  match(transfer, early->header, early->data.data());
  early_.erase(early);
  flush();
}

bool Channel::has_message(uint64_t tag) const {
  return std::ranges::any_of(early_, [&](const Early& each) { return each.header.tag == tag; });
}

// For an offer, or an eager message that has arrived whole. Null `data` is in place already.
void Channel::match(Transfer& transfer, const Header& header, const std::byte* data) {
  require(header.size <= transfer.size);
  if (header.kind == kOffer) {
    transfer.tag = kAccepted | header.ticket;
    posted_.push(transfer);
    return enqueue({kAccept, 0, 0, 0, header.ticket});
  }
  if (data) std::copy_n(data, header.size, transfer.data);
  transfer.size = header.size;
  finish(transfer);
  if (header.kind != kEager) return;
  owed_ += sizeof(Header) + header.size;
  if (owed_ >= window_ / 4) enqueue({kCredit, 0, 0, 0, 0});
}

void Channel::finish(Transfer& transfer) {
  transfer.done = true;
  --unfinished_;
}

void Channel::enqueue(Header header, Transfer* transfer) {
  spent_ -= owed_;
  header.credit = static_cast<uint32_t>(std::exchange(owed_, 0));
  outgoing_.push_back({header, transfer});
}

bool Channel::progress() {
  const bool drained = drain();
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

bool Channel::drain() {
  bool moved = false;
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
    if (!routed_ && !(routed_ = route())) break;
    const bool has_data = header_.kind == kEager || header_.kind == kExpected;
    if (has_data && !fill(target_ ? target_->data : spare_.data(), data_bytes_, header_.size))
      break;
    if (target_) {
      match(*std::exchange(target_, nullptr), header_, nullptr);
    } else if (header_.kind == kEager || header_.kind == kOffer) {
      // Its receive may have been posted while its data was coming.
      if (Transfer* late = posted_.take([&](auto& posted) { return posted.tag == header_.tag; })) {
        match(*late, header_, spare_.data());
      } else {
        early_.push_back({header_, std::exchange(spare_, {})});
      }
    }
    header_bytes_ = data_bytes_ = 0;
    routed_ = false;
    moved = true;
  }
  return moved;
}

// Acts on the header that has come, and finds the place for its data. False: there is none yet.
bool Channel::route() {
  require(header_.kind <= kCredit);
  credit_ += std::exchange(header_.credit, 0);
  require(credit_ <= window_);
  if (header_.kind == kEager) {
    require(header_.size <= window_ && (spent_ += sizeof(Header) + header_.size) <= window_);
  }
  if (header_.kind == kAccept) {
    Transfer* offer = offered_.take([&](auto& sent) { return sent.ticket == header_.ticket; });
    require(offer);
    enqueue({kExpected, 0, kAccepted | header_.ticket, offer->size, 0}, offer);
  } else if (header_.kind != kCredit) {
    target_ = posted_.take([&](auto& posted) { return posted.tag == header_.tag; });
    if (!target_ && header_.kind == kExpected) return false;
    require(!target_ || header_.size <= target_->size);
    if (!target_ && header_.kind == kEager) spare_.resize(header_.size);
  }
  return true;
}

void Channel::add_poll_fds(std::vector<pollfd>& sockets) const {
  const bool held_up = header_bytes_ == sizeof(Header) && !routed_;
  link_->add_poll_fds(sockets, !held_up, !outgoing_.empty());
}

}  // namespace commlib
