#include "collectives/halving.h"

#include <bit>

#include "collectives/thresholds.h"

namespace commlib {

// The bytes [at, at + limit) of every cell, packed rail by rail.
class HalvingAlgorithm::Wave {
 public:
  Wave(HalvingAlgorithm& owner, Call& call, const Topology& topology, const Grid& grid, size_t at,
       size_t limit)
      : owner_(owner),
        call_(call),
        topology_(topology),
        grid_(grid),
        round_(owner.round_),
        mapped_(owner.context_.mapped),
        hosts_(topology.hosts()),
        at_(at),
        limit_(limit) {
    owner.offsets_.assign(1, 0);
    for (int rail = 0; rail < topology.rails(); ++rail) {
      for (int row = 0; row < hosts_; ++row) {
        owner.offsets_.push_back(owner.offsets_.back() + piece(rail, row).size);
      }
    }
    packed_ = owner.packed_.reserve(owner.offsets_.back());
    owner.terms_.resize(topology.carried().size());
  }

  Task reduce() {
    for (int rail = 0; rail < topology_.rails(); ++rail) {
      if (!is_packed(rail, &MappedTensors::can_read)) continue;
      for_each_piece(rail,
                     [&](Part part, std::byte* to) { call_.in.read(part.offset, part.size, to); });
    }
    if (topology_.locals().size() > 1) {
      collect();
      co_await round_.completion(call_);
      sum(hosts_, false);
      co_await mapped_.confirmation(call_);
    }
    for (int kept = std::bit_floor<unsigned>(hosts_ - 1); kept; kept /= 2) {
      const int held = std::min(2 * kept, hosts_);
      begin();
      for (size_t mine = 0; const int rail : topology_.carried()) {
        owner_.terms_[mine++] = {data(rail, 0), round_.receive(topology_.neighbour(-kept, rail),
                                                               rows(rail, 0, held - kept).size)};
        send(topology_.neighbour(kept, rail), rows(rail, kept, held));
      }
      co_await round_.completion(call_);
      sum(held - kept, kept == 1);
    }
    const int own = topology_.carried()[0];
    if (!grid_.spreads) call_.out.write(at_, piece(own, 0).size, data(own, 0));
  }

  Task spread() {
    const int own = topology_.carried()[0];
    if (!grid_.reduces) call_.out.read(piece(own, 0).offset, piece(own, 0).size, data(own, 0));
    for (int kept = 1; kept < hosts_; kept *= 2) {
      const int held = std::min(2 * kept, hosts_);
      begin();
      for (const int rail : topology_.carried()) {
        receive(topology_.neighbour(kept, rail), rows(rail, kept, held));
        send(topology_.neighbour(-kept, rail), rows(rail, 0, held - kept));
      }
      co_await round_.completion(call_);
    }
    hand_out();
    co_await round_.completion(call_);
    for (int rail = 0; rail < topology_.rails() && call_.out; ++rail) {
      const bool is_written = !is_packed(rail, &MappedTensors::can_write);
      for_each_piece(rail, [&](Part part, std::byte* at) {
        is_written ? mapped_.expect(part) : call_.out.write(part.offset, part.size, at);
      });
    }
  }

 private:
  Part piece(int rail, int row) const {
    return grid_.cell(topology_.host(row), rail).piece(at_, limit_);
  }
  // Within what is packed.
  Part rows(int rail, int first, int end) const {
    const size_t* offsets = &owner_.offsets_[rail * hosts_];
    return {offsets[first], offsets[end] - offsets[first]};
  }
  std::byte* data(int rail, int row) const { return packed_ + rows(rail, row, row).offset; }
  void for_each_piece(int rail, auto visit) const {
    for (int row = 0; row < hosts_; ++row) visit(piece(rail, row), data(rail, row));
  }
  // False where the rail's carrier reaches this rank's tensor by itself.
  bool is_packed(int rail, bool (MappedTensors::*can_reach)(int, int) const) const {
    const int carrier = topology_.neighbour(0, rail);
    return carrier == topology_.rank() || !(mapped_.*can_reach)(carrier, topology_.rank());
  }
  const std::byte* pack_input_of(int local, int rail) {
    std::byte* const packed = round_.take(rows(rail, 0, hosts_).size);
    for_each_piece(rail, [&](Part part, std::byte* own) {
      mapped_.read(local, part, packed + (own - data(rail, 0)));
    });
    return packed;
  }

  void begin() {
    round_.begin(call_, topology_.carried().size() * topology_.locals().size() * room());
  }
  size_t room() const { return hosts_ * std::min(limit_, grid_.longest() + 64) + 64; }
  void send(int peer, Part part) { round_.send(peer, packed_ + part.offset, part.size); }
  void receive(int peer, Part part) { round_.receive(peer, packed_ + part.offset, part.size); }

  void collect() {
    begin();
    for (int rail = 0, mine = 0; rail < topology_.rails(); ++rail) {
      const Part all = rows(rail, 0, hosts_);
      if (const int carrier = topology_.neighbour(0, rail); carrier != topology_.rank()) {
        if (is_packed(rail, &MappedTensors::can_read)) send(carrier, all);
        continue;
      }
      auto& terms = owner_.terms_[mine++];
      terms.clear();
      for (const int local : topology_.locals()) {
        terms.push_back(local == topology_.rank()  ? data(rail, 0)
                        : mapped_.has_input(local) ? pack_input_of(local, rail)
                                                   : round_.receive(local, all.size));
      }
    }
  }

  void sum(int row_count, bool last) {
    for (size_t mine = 0; const int rail : topology_.carried()) {
      std::byte* target = data(rail, 0);
      owner_.context_.reduce(call_, {&target, 1}, owner_.terms_[mine++],
                             rows(rail, 0, row_count).size, last);
    }
  }

  void hand_out() {
    begin();
    const int rank = topology_.rank();
    for (int rail = 0; rail < topology_.rails(); ++rail) {
      const Part all = rows(rail, 0, hosts_);
      if (const int carrier = topology_.neighbour(0, rail); carrier != rank) {
        if (call_.has_result(rank) && !mapped_.can_write(carrier, rank)) receive(carrier, all);
        continue;
      }
      for (const int local : topology_.locals()) {
        if (local == rank || !call_.has_result(local)) continue;
        if (mapped_.has_output(local)) {
          for_each_piece(rail, [&](Part part, std::byte* at) { mapped_.write(local, part, at); });
        } else {
          send(local, all);
        }
      }
    }
  }

  HalvingAlgorithm& owner_;
  Call& call_;
  const Topology& topology_;
  const Grid& grid_;
  Round& round_;
  MappedTensors& mapped_;
  const int hosts_;
  const size_t at_, limit_;
  std::byte* packed_;
};

Task HalvingAlgorithm::run(Call& call, const Topology& topology, const Grid grid) {
  const size_t limit = thresholds::share(thresholds::kHalvingWave, grid.cells());
  for (size_t at = 0; at < grid.longest(); at += limit) {
    Wave wave(*this, call, topology, grid, at, limit);
    if (grid.reduces) co_await wave.reduce();
    if (grid.spreads) co_await wave.spread();
  }
}

}  // namespace commlib
