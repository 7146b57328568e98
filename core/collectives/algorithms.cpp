#include "collectives/algorithms.h"

#include <algorithm>
#include <atomic>
#include <bit>

#include "collectives/scan.h"
#include "collectives/thresholds.h"

namespace commlib {
namespace {

// How many communicators of a process keep their staging memory, which is some MiB for each.
constexpr int kMostKeepers = 64;
std::atomic<int> keepers = 0;

}  // namespace

Algorithms::Algorithms(Context& context, Transport& transport)
    : context_(context),
      mapped_(context.mapped),
      transport_(transport),
      rank_(context.rank),
      size_(context.size),
      one_host_(std::vector<int>(size_), rank_) {}

Algorithms::~Algorithms() { keepers -= keeps_staging_; }

Task Algorithms::run(Call& call) {
  if (!keeps_staging_ && !(keeps_staging_ = ++keepers <= kMostKeepers)) {
    --keepers;
    return run_and_free_staging(call);
  }
  return start(call);
}

Task Algorithms::run_and_free_staging(Call& call) {
  co_await start(call);
  ring_.reset();
  halving_.reset();
  context_.scratch = {};
}

Task Algorithms::start(Call& call) {
  return mapped_.is_open() ? run_mapped(call) : run_algorithm(call);
}

// Every rank of this host tells every other whether it can.
Task Algorithms::agree_within_host(Call& call, bool& all_can) {
  Round& round = within_host_ ? *within_host_ : within_host_.emplace(transport_);
  const std::span<const int> peers = mapped_.peers();
  round.begin(call, peers.size() + 64);
  std::byte* const votes = round.take(peers.size() + 1);
  votes[0] = std::byte{all_can};
  for (size_t at = 1; const int peer : peers) round.receive(peer, votes + at++, 1);
  for (const int peer : peers) round.send(peer, votes, 1);
  // A rank with little to do may wait here for most of the call, which is no reason to time out.
  for (uint64_t seen = 0; !round.is_complete(call); seen = mapped_.progress_of_peers()) {
    co_await call.fiber.until(
        [&] { return round.is_complete(call) || mapped_.progress_of_peers() != seen; });
  }
  all_can = std::ranges::count(votes, votes + peers.size() + 1, std::byte{false}) == 0;
}

// Other hosts build on this one's work at once, so here the ranks first make sure that they can.
Task Algorithms::run_mapped(Call& call) {
  const bool is_misplaced = mapped_.has_misplaced_input(call);
  bool all_can = !is_misplaced && mapped_.map_all();
  co_await agree_within_host(call, all_can);
  if (is_misplaced) {
    mapped_.withdraw();
  } else if (!all_can) {
    mapped_.disable();
  }
  const bool is_pairwise = call.kind >= Kind::kGather;
  if (all_can && is_pairwise) {
    for (size_t at = 0; at < context_.plan.longest; at += thresholds::kMappedRound) {
      co_await mapped_.copy(call, {at, thresholds::kMappedRound}, context_.scratch);
      co_await agree_within_host(call, all_can);
    }
  }
  co_await run_algorithm(call);
  if (all_can && !is_pairwise) {
    co_await mapped_.confirmation(call);
    co_await agree_within_host(call, all_can);
  }
  mapped_.close(call);
}

Task Algorithms::move_unmapped(Call& call, Flow outgoing, Flow incoming) {
  return move(call, mapped_.carries(rank_, outgoing.peer) ? Flow{} : outgoing,
              mapped_.carries(incoming.peer, rank_) ? Flow{} : incoming);
}

void Algorithms::copy_own(Call& call, Part part, size_t offset) {
  if (!mapped_.is_open()) copy_part(call.in, part, call.out, offset, context_.scratch);
}

Task Algorithms::run_algorithm(Call& call) {
  switch (call.kind) {
    case Kind::kBroadcast:
      return broadcast(call);
    case Kind::kGather:
      return gather(call);
    case Kind::kScatter:
      return scatter(call);
    case Kind::kAlltoall:
      return alltoall(call);
    case Kind::kScan:
    case Kind::kExclusiveScan:
      return scan_along_chain(context_, transport_, call);
    default:
      return on_grid(call);
  }
}

Task Algorithms::on_grid(Call& call) {
  if (!call.is_reduction()) {
    const size_t own = context_.plan.receive[rank_].offset;
    copy_part(call.in, {0, call.in.bytes()}, call.out, own, context_.scratch);
  }
  // Each hop between hosts rounds a 16-bit sum. In one step, every rank sends each part straight to
  // its owner, which sums in float32 and rounds once.
  const bool in_one_step = call.is_reduction() && is_half(call.in.shape().dtype) &&
                           (context_.group.on_one_host() || context_.plan.may_overflow);
  const Topology& topology = in_one_step ? one_host_ : context_.topology;
  const Grid grid(context_, topology, call);
  // Up to three hosts a ring takes no more rounds.
  const bool halves = topology.hosts() > 3 && grid.longest() < context_.tuning.ring_cell;
  if (halves) {
    if (!halving_) halving_.emplace(context_, transport_);
    return halving_->run(call, topology, grid);
  }
  if (!ring_) ring_.emplace(context_, transport_);
  return ring_->run(call, topology, grid);
}

// Down a binomial tree, or a chain, of `count` ranks. This one is `place` after the first.
Task Algorithms::pass_down(Call& call, Part chunk, int count, int place, bool chain, auto rank_at) {
  const int to_parent = chain ? 1 : place & -place;
  const int reach = chain   ? 2
                    : place ? to_parent
                            : static_cast<int>(std::bit_ceil<unsigned>(count));
  const View& held = rank_ == call.root ? call.in : call.out;
  if (place) co_await move(call, {}, {&call.out, chunk, rank_at(place - to_parent)});
  for (int distance = reach / 2; distance; distance /= 2) {
    if (place + distance >= count) continue;
    co_await move(call, {&held, chunk, rank_at(place + distance)}, {});
  }
}

// From `holder` to the other ranks of this host. `carrier` will pass the chunk on.
Task Algorithms::broadcast_within_host(Call& call, Part chunk, int holder, int carrier) {
  const Topology& topology = context_.topology;
  const std::vector<int>& locals = topology.locals();
  const auto has_output = [&](int r) { return r == holder || mapped_.has_output(r); };
  if (mapped_.has_input(holder)) {
    if (rank_ != holder) mapped_.read(holder, chunk, call.out, chunk.offset);
    co_await mapped_.confirmation(call);
  } else if (!mapped_.is_open() || !std::ranges::all_of(locals, has_output)) {
    const int count = static_cast<int>(locals.size());
    const int first = static_cast<int>(std::ranges::find(locals, holder) - locals.begin());
    co_await pass_down(call, chunk, count, (topology.carried()[0] + count - first) % count, false,
                       [&](int place) { return locals[(first + place) % count]; });
  } else if (rank_ == holder) {
    const View& held = rank_ == call.root ? call.in : call.out;
    if (carrier != holder) co_await move(call, {&held, chunk, carrier}, {});
    std::byte* packed = held.dense() ? nullptr : context_.scratch.reserve(chunk.size);
    const std::byte* data = held.source(chunk.offset, chunk.size, packed);
    for (const int local : locals) {
      if (local != holder && local != carrier) mapped_.write(local, chunk, data);
    }
  } else if (rank_ == carrier) {
    co_await move(call, {}, {&call.out, chunk, holder});
  } else {
    mapped_.expect(chunk);
  }
}

// Chunks go to the other hosts on the rails in rotation. On each host, the rail's carrier forwards
// the chunk to the other ranks. Every level works on its own chunk.
Task Algorithms::broadcast(Call& call) {
  const Topology& topology = context_.topology;
  const Part whole = {0, call.in.bytes()};
  const bool chain = whole.size > context_.tuning.chain_broadcast;
  const int hosts = topology.hosts(), source = topology.host_of(call.root);
  const int distance = (topology.host() + hosts - source) % hosts;
  for (size_t at = 0, step = 0; at < whole.size; at += thresholds::kChunk, ++step) {
    const Part chunk = whole.piece(at, thresholds::kChunk);
    const int rail = static_cast<int>(step % topology.rails());
    const int carrier = topology.neighbour(0, rail);
    if (!distance) co_await broadcast_within_host(call, chunk, call.root, carrier);
    if (carrier == rank_) {
      co_await pass_down(call, chunk, hosts, distance, chain, [&](int place) {
        return topology.carrier((source + place) % hosts, rail);
      });
    }
    if (distance) co_await broadcast_within_host(call, chunk, carrier, carrier);
  }
  if (rank_ == call.root) copy_part(call.in, whole, call.out, 0, context_.scratch);
}

Task Algorithms::gather(Call& call) {
  const Part mine = {0, call.in.bytes()};
  const auto& parts = context_.plan.receive;
  if (rank_ != call.root) {
    co_await move_unmapped(call, {&call.in, mine, call.root}, {});
    co_return;
  }
  copy_own(call, mine, parts[rank_].offset);
  for (int step = 1; step < size_; ++step) {
    co_await move_unmapped(call, {}, {&call.out, parts[shifted(step)], shifted(step)});
  }
}

Task Algorithms::scatter(Call& call) {
  const auto& parts = context_.plan.send;
  if (rank_ != call.root) {
    co_await move_unmapped(call, {}, {&call.out, {0, call.out.bytes()}, call.root});
    co_return;
  }
  for (int step = 1; step < size_; ++step) {
    co_await move_unmapped(call, {&call.in, parts[shifted(step)], shifted(step)}, {});
  }
  copy_own(call, parts[rank_], 0);
}

Task Algorithms::alltoall(Call& call) {
  const Plan& plan = context_.plan;
  copy_own(call, plan.send[rank_], plan.receive[rank_].offset);
  for (int step = 1; step < size_; ++step) {
    const int to = shifted(step), from = shifted(-step);
    co_await move_unmapped(call, {&call.in, plan.send[to], to},
                           {&call.out, plan.receive[from], from});
  }
}

}  // namespace commlib
