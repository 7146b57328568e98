#pragma once

#include "collectives/exchange.h"
#include "collectives/topology.h"
#include "transport/transport.h"

namespace commlib {

// The exchange over a transport. The first rank of each host collects the records there, and
// distributes all of them at the end. In between, these ranks use Bruck's recursive doubling: in
// ceil(log2 h) rounds, each passes the records that it has to the host 1, 2, 4, ... below it.
class DoublingExchange final : public Exchange {
 public:
  DoublingExchange(Transport& transport, const Topology& topology, size_t inline_total, int ranks);

  std::byte* prepare(size_t size) override;
  Task run(Call& call, Signature signature) override;

 private:
  Task lead(Call& call, size_t start, size_t end);
  Task follow(Call& call, size_t start, size_t end);
  Task hand_out(Call& call, size_t start, size_t end);
  size_t index(int first, int last, size_t start, size_t size);
  std::byte* buffer() { return buffer_.reserve(capacity_); }

  Transport& transport_;
  const Topology& topology_;
  const size_t capacity_;
  Scratch buffer_;  // headers and payloads
  size_t size_ = 0;
  // The order of the records: the ranks of each host, from this one upwards.
  std::vector<int> order_;
  std::vector<int> ranks_before_;  // by distance to a host
  std::vector<size_t> ends_;       // of the records in the buffer, in that order
  std::vector<Transfer> handed_;
};

}  // namespace commlib
