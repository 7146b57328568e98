#include "collectives/ring.h"

#include "collectives/thresholds.h"

namespace commlib {
namespace {

constexpr int kPipelines = 4;

size_t piece_size(const Context& context, const Topology& topology) {
  const int rails = topology.rails();
  if (context.group.on_one_host()) {
    const size_t most = thresholds::share(thresholds::kHostRingRound, rails);
    return context.group.has_network ? std::min(most, thresholds::kHostRingPiece) : most;
  }
  // The most that a rank stages in a round: a piece for every rail, one from every local on each
  // rail that it carries, and there the sums too.
  const int pieces = topology.hosts() * rails == context.size ? 2 * rails + 2 : 4 * rails;
  return thresholds::share(4 * context.tuning.ring_piece, pieces) * context.streams;
}

}  // namespace

// What each round of one call does. With h hosts, rounds 0 to h-1 reduce, and h to 2h-1 spread.
class RingAlgorithm::Pass {
 public:
  Pass(Context& context, Call& call, const Topology& topology, const Grid& grid)
      : context_(context),
        mapped_(context.mapped),
        call_(call),
        topology_(topology),
        grid_(grid),
        hosts_(topology.hosts()),
        limit(std::min(piece_size(context, topology), grid.longest() / 64 * 64 + 64)),
        // These two rounds stay within the host, and have nothing to do if it is one rank's.
        first(grid.reduces ? topology.rails() == 1 : hosts_),
        end(grid.spreads ? 2 * hosts_ - (topology.rails() == 1) : hosts_) {}

  void begin(Pipeline& pipeline, int round) const {
    const size_t carried = topology_.carried().size();
    pipeline.round.begin(call_,
                         limit * (topology_.rails() + carried * (topology_.locals().size() + 3)));
    pipeline.held.resize(carried);
    pipeline.terms.resize(carried);
    round < hosts_ ? collect(pipeline, round) : spread(pipeline, round - hosts_);
  }

  void finish(Pipeline& pipeline, int round) const {
    if (round < hosts_ && (round || !is_alone())) sum(pipeline, round);
  }

 private:
  bool is_alone() const { return topology_.locals().size() == 1; }
  Part piece(const Pipeline& pipeline, int distance, int rail) const {
    return grid_.cell(topology_.host(distance), rail).piece(pipeline.at, limit);
  }

  // A row's sum starts just after its own host, and grows on the way round.
  void collect(Pipeline& pipeline, int step) const {
    if (!step && is_alone()) return;
    Round& round = pipeline.round;
    for (int rail = 0, mine = 0; rail < topology_.rails(); ++rail) {
      const Part part = piece(pipeline, -step - 1, rail);
      if (const int carrier = topology_.neighbour(0, rail); carrier != topology_.rank()) {
        if (!mapped_.can_read(carrier, topology_.rank())) {
          round.send(carrier, round.source(call_.in, part), part.size);
        }
        continue;
      }
      auto& terms = pipeline.terms[mine];
      terms.clear();
      if (step) {
        const Part before = piece(pipeline, -step, rail);
        if (step == 1 && is_alone()) pipeline.held[mine] = round.source(call_.in, before);
        terms.push_back(round.receive(topology_.neighbour(-1, rail), part.size));
        round.send(topology_.neighbour(1, rail), pipeline.held[mine], before.size);
      }
      for (const int local : topology_.locals()) {
        terms.push_back(local == topology_.rank() ? round.source(call_.in, part)
                        : mapped_.has_input(local)
                            ? mapped_.source(local, part, round.take(part.size))
                            : round.receive(local, part.size));
      }
      ++mine;
    }
  }

  void sum(Pipeline& pipeline, int step) const {
    const bool last = step == hosts_ - 1;
    for (size_t mine = 0; mine < pipeline.held.size(); ++mine) {
      Part part = piece(pipeline, -step - 1, topology_.carried()[mine]);
      if (!part.size) continue;
      if (!grid_.spreads) part.offset = pipeline.at;
      // What came from the host before is this rank's to overwrite, and still in its cache.
      std::byte* target = last   ? pipeline.round.target(call_.out, part)
                          : step ? const_cast<std::byte*>(pipeline.terms[mine][0])
                                 : pipeline.round.take(part.size);
      context_.reduce(call_, {&target, 1}, pipeline.terms[mine], part.size, last);
      if (last && call_.out) call_.out.write(part.offset, part.size, target);
      pipeline.held[mine] = target;
    }
  }

  // Whether the host at `distance` passes a row on. In a reduce, rows stop at the root's host.
  bool forwards(int distance, int step) const {
    if (call_.kind != Kind::kReduce) return step < hosts_ - 1;
    return step < (topology_.host(distance) + hosts_ - topology_.host_of(call_.root)) % hosts_;
  }

  // Whether a step spreads the inputs of this host's own ranks.
  bool is_contribution(int step) const { return !step && !grid_.reduces; }

  void spread(Pipeline& pipeline, int step) const {
    Round& round = pipeline.round;
    const int rank = topology_.rank();
    for (int rail = 0, mine = 0; rail < topology_.rails(); ++rail) {
      const Part part = piece(pipeline, -step, rail);
      if (const int carrier = topology_.neighbour(0, rail); carrier != rank) {
        if (!call_.has_result(rank)) continue;
        if (mapped_.can_write(carrier, rank)) {
          mapped_.expect(part);
        } else if (is_contribution(step) && mapped_.has_input(carrier)) {
          const size_t start = context_.plan.receive[carrier].offset;
          if (part.size)
            mapped_.read(carrier, {part.offset - start, part.size}, call_.out, part.offset);
        } else {
          round.receive(carrier, call_.out, part);
        }
        continue;
      }
      const std::byte*& held = pipeline.held[mine++];
      const std::byte* const data = is_contribution(step) ? round.source(call_.out, part) : held;
      if (forwards(-1, step)) {
        held = round.receive(topology_.neighbour(-1, rail), call_.out,
                             piece(pipeline, -step - 1, rail));
      }
      if (forwards(0, step)) round.send(topology_.neighbour(1, rail), data, part.size);
      for (const int local : topology_.locals()) {
        if (local == rank || !call_.has_result(local)) continue;
        if (mapped_.has_output(local)) {
          mapped_.write(local, part, data);
        } else if (!is_contribution(step) || !mapped_.has_input(rank)) {
          round.send(local, data, part.size);
        }
      }
    }
  }

  Context& context_;
  MappedTensors& mapped_;
  Call& call_;
  const Topology& topology_;
  const Grid& grid_;
  const int hosts_;

 public:
  const size_t limit;    // of a piece
  const int first, end;  // of a wave's rounds
};

RingAlgorithm::RingAlgorithm(Context& context, Transport& transport) : context_(context) {
  for (int i = 0; i < kPipelines; ++i) pipelines_.emplace_back(transport);
}

Task RingAlgorithm::run(Call& call, const Topology& topology, const Grid grid) {
  const Pass pass(context_, call, topology, grid);
  const int64_t rounds = pass.end - pass.first;
  const int64_t waves = (grid.longest() + pass.limit - 1) / pass.limit;
  // On one host a rank never waits for a wire, and more pipelines would only overflow its cache.
  const int64_t width = std::min<int64_t>(waves, context_.group.on_one_host() ? 1 : kPipelines);
  for (int64_t tick = 0, unfinished = width; unfinished; ++tick) {
    for (int64_t lag = 0; lag < width && lag <= tick; ++lag) {
      Pipeline& pipeline = pipelines_[lag];
      const int64_t step = tick - lag, steps = (waves - lag + width - 1) / width * rounds;
      if (step > steps) continue;
      if (step) {
        co_await pipeline.round.completion(call);
        pass.finish(pipeline, pass.first + (step - 1) % rounds);
        if (context_.mapped.is_open()) co_await context_.mapped.confirmation(call);
      }
      if (step == steps) {
        --unfinished;
        continue;
      }
      pipeline.at = (step / rounds * width + lag) * pass.limit;
      pass.begin(pipeline, pass.first + step % rounds);
    }
  }
}

}  // namespace commlib
