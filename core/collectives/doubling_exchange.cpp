#include "collectives/doubling_exchange.h"

#include <cstring>

#include "collectives/messages.h"
#include "collectives/thresholds.h"

namespace commlib {
namespace {

// What precedes each payload. Most signatures are only a hash, and travel without their other
// fields: a small message then fits one cache line of a queue, or a network card's descriptor.
struct RecordHeader {
  uint32_t length;  // of this header
  uint32_t payload_size;
  Signature signature;
};
constexpr size_t kShortHeader = offsetof(RecordHeader, signature.in);
// This rank's own payload is aligned for the vector kernels.
constexpr size_t kOwnPayload = 64;

uint64_t tag_of(const Call& call) { return kExchangeTag | call.route(); }

}  // namespace

DoublingExchange::DoublingExchange(Transport& transport, const Topology& topology,
                                   size_t inline_total, int ranks)
    : Exchange(ranks, thresholds::share(inline_total, ranks)),
      transport_(transport),
      topology_(topology),
      // A rank that follows gets its own record back.
      capacity_(kOwnPayload +
                (ranks + 1) * (sizeof(RecordHeader) + inline_limit + extra_room(ranks))),
      ranks_before_(1),
      ends_(ranks),
      handed_(topology.locals().size() - 1) {
  for (int distance = 0; distance < topology.hosts(); ++distance) {
    const std::vector<int>& there = topology.ranks_on(topology.host(distance));
    order_.insert(order_.end(), there.begin(), there.end());
    ranks_before_.push_back(static_cast<int>(order_.size()));
  }
}

std::byte* DoublingExchange::prepare(size_t size) {
  size_ = size;
  return buffer() + kOwnPayload;
}

// Takes in the records [first, last) from a message, and returns where they end.
size_t DoublingExchange::index(int first, int last, size_t start, size_t size) {
  for (const size_t end = start + size; first < last; ++first) {
    const std::byte* record = buffer() + start;
    const size_t room = end - start;
    RecordHeader header = {};
    if (room >= kShortHeader) std::memcpy(static_cast<void*>(&header), record, kShortHeader);
    const size_t whole = size_t{header.length} + header.payload_size;
    if ((header.length != kShortHeader && header.length != sizeof header) || whole > room) {
      throw Error{COMMLIB_FAILED, "a peer sent a damaged signature"};
    }
    if (header.length == sizeof header) std::memcpy(&header, record, sizeof header);
    records[order_[first]] = {header.signature, {record + header.length, header.payload_size}};
    ends_[first] = start += whole;
  }
  return start;
}

Task DoublingExchange::run(Call& call, Signature signature) {
  const uint32_t length = signature.in || signature.out ? sizeof(RecordHeader) : kShortHeader;
  const RecordHeader header = {length, static_cast<uint32_t>(size_), signature};
  const size_t start = kOwnPayload - length, end = kOwnPayload + size_;
  std::memcpy(buffer() + start, &header, length);
  return topology_.rank() == order_[0] ? lead(call, start, end) : follow(call, start, end);
}

Task DoublingExchange::follow(Call& call, size_t start, size_t end) {
  Transfer sending, receiving;
  post_send(transport_, sending, order_[0], tag_of(call), buffer() + start, end - start, false);
  post_receive(transport_, receiving, order_[0], tag_of(call), buffer() + end, capacity_ - end);
  co_await completion(call, receiving);
  co_await completion(call, sending);
  index(0, ranks_before_.back(), end, receiving.size);
}

Task DoublingExchange::lead(Call& call, size_t start, size_t end) {
  Transfer sending, receiving;
  const auto receive_from = [&](int peer) {
    post_receive(transport_, receiving, peer, tag_of(call), buffer() + end, capacity_ - end);
  };
  index(0, 1, start, end - start);
  for (int place = 1; place < ranks_before_[1]; ++place) {
    receive_from(order_[place]);
    co_await completion(call, receiving);
    end = index(place, place + 1, end, receiving.size);
  }
  for (int held = 1, hosts = topology_.hosts(); held < hosts; held *= 2) {
    const int count = std::min(held, hosts - held);
    // The send first: the receive is then posted while the message travels.
    post_send(transport_, sending, topology_.neighbour(-held, 0), tag_of(call), buffer() + start,
              ends_[ranks_before_[count] - 1] - start, false);
    receive_from(order_[ranks_before_[held]]);
    co_await completion(call, receiving);
    co_await completion(call, sending);
    end = index(ranks_before_[held], ranks_before_[held + count], end, receiving.size);
  }
  if (!handed_.empty()) co_await hand_out(call, start, end);
}

Task DoublingExchange::hand_out(Call& call, size_t start, size_t end) {
  for (int place = 1; Transfer& sending : handed_) {
    post_send(transport_, sending, order_[place++], tag_of(call), buffer() + start, end - start,
              true);
  }
  for (Transfer& sending : handed_) co_await completion(call, sending);
}

}  // namespace commlib
