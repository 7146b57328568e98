#include "shm/backend.h"

#include "collectives/messages.h"
#include "shm/arrays.h"

namespace commlib {

ShmBackend::ShmBackend(Context& context, const Segment& segment, ShmExchange& exchange,
                       CmaAccess& cma, bool oversubscribed)
    : context_(context),
      segment_(segment),
      exchange_(exchange),
      direct_(context, exchange, cma),
      rank_(context.rank),
      size_(context.size),
      step_bytes_(Tuning::either(context.tuning.shm_step, oversubscribed || size_ > 4
                                                              ? thresholds::kShmLongStep
                                                              : thresholds::kShmStep)),
      cell_(thresholds::share(step_bytes_, size_)),
      moved_step_(Tuning::either(context.tuning.shm_piece, oversubscribed || size_ > 4
                                                               ? thresholds::kShmLongStep
                                                               : thresholds::kShmPiece)),
      moved_cell_(std::min(thresholds::share(thresholds::kShmLongStep, size_), moved_step_)),
      targets_(size_) {}

Task ShmBackend::run(Call& call) {
  if (is_shared(call)) return reduce_shared(call);
  return direct_.accepts(call) ? run_direct(call) : run_staged(call);
}

Task ShmBackend::run_direct(Call& call) {
  bool done = false;
  co_await direct_.run(call, done);
  context_.plan.prestaged = false;
  if (!done) co_await run_staged(call);
}

Task ShmBackend::run_staged(Call& call) {
  if (call.is_reduction()) return reduce_staged(call);
  return call.kind == Kind::kScatter || call.kind == Kind::kAlltoall ? scatter(call) : gather(call);
}

void ShmBackend::stage(const View& in, Part piece, std::byte* cell) const {
  if (!in.dense()) return in.read(piece.offset, piece.size, cell);
  context_.kernels.copy(cell, in.dense() + piece.offset, piece.size);
}

void ShmBackend::unstage(std::byte* cell, const View& out, Part piece, bool only_reader) const {
  if (!out.dense()) return out.write(piece.offset, piece.size, cell);
  if (only_reader) return context_.kernels.take(out.dense() + piece.offset, cell, piece.size);
  context_.kernels.copy(out.dense() + piece.offset, cell, piece.size);
}

void ShmBackend::stage_for_owners(const Call& call, size_t at, size_t cell, auto part_of) {
  for (int r = 0; r < size_; ++r) {
    if (r != rank_) stage(call.in, part_of(r).piece(at, cell), exchange_.next() + r * cell);
  }
}

// The step buffer is free during the agreement, which can then be the first step too.
void ShmBackend::prestage(const Call& call) {
  const size_t bytes = call.in.bytes();
  const auto rows_for = [&](int r) {
    const int64_t rows = call.in.shape().rows();
    const size_t row_bytes = bytes / rows;
    const int64_t before = rows / size_ * r + std::min<int64_t>(r, rows % size_);
    return Part{before * row_bytes, even_share(rows, size_, r) * row_bytes};
  };
  switch (call.kind) {
    case Kind::kAllreduce:
    case Kind::kReduce:
      return stage_for_owners(call, 0, cell_, [&](int r) { return reduced_by(r, size_, bytes); });
    case Kind::kReduceScatter:
    case Kind::kAlltoall:
      if (direct_.prestage(call, rows_for)) return;
      return stage_for_owners(call, 0, call.is_reduction() ? cell_ : moved_cell_, rows_for);
    default:
      if (direct_.prestage(call, [&](int) { return Part{0, bytes}; })) return;
      if (is_wanted(call)) stage(call.in, Part{0, bytes}.piece(0, moved_step_), exchange_.next());
  }
}

bool ShmBackend::is_wanted(const Call& call) const {
  return size_ > 1 && (call.kind != Kind::kGather || rank_ != call.root);
}

// Each rank keeps mapped only the arrays that it holds, so all must be using the same ones.
bool ShmBackend::is_shared(const Call& call) const {
  const auto& places = context_.plan.shared;
  return call.kind == Kind::kAllreduce && std::ranges::all_of(places, [&](Plan::Shared place) {
           return place.in && arrays::mapping_of(place.in) == arrays::mapping_of(places[0].in) &&
                  arrays::mapping_of(place.out) == arrays::mapping_of(places[0].out);
         });
}

// Each rank reads its part of every input, and writes the result into every output.
Task ShmBackend::reduce_shared(Call& call) {
  const Plan& plan = context_.plan;
  std::atomic<bool>& broken = segment_.slot(0).broken;
  std::atomic<size_t>& writing_to = segment_.slot(rank_).writing_to;
  for (size_t at = 0; at < plan.send[rank_].size; at += thresholds::kShmLongStep) {
    const Part piece = plan.send[rank_].piece(at, thresholds::kShmLongStep);
    for (int r = 0; r < size_; ++r) {
      const Plan::Shared theirs = plan.shared[r], mine = plan.shared[rank_];
      context_.sources[r] = call.in.dense() + (theirs.in - mine.in) + piece.offset;
      targets_[r] = call.out.dense() + (theirs.out - mine.out) + piece.offset;
    }
    // With abandon(): either this rank sees the break, or the aborting rank sees it writing.
    writing_to.store(piece.offset + piece.size);
    if (!broken.load()) context_.reduce(call, targets_, context_.sources, piece.size);
    writing_to.store(0, std::memory_order_release);
    co_await call.fiber.until([&] { return !broken.load(); });
  }
  co_await exchange_.step(call);
}

// No rank begins another piece. One that is inside a piece may be frozen there, and finish it at
// any time, so that piece of this rank's `out` moves to pages that no other process maps.
void ShmBackend::abandon(const Call& call) {
  segment_.slot(0).broken.store(true);
  for (int r = 0; r < size_; ++r) {
    const size_t end = segment_.slot(r).writing_to.load();
    const size_t size = std::min(end, thresholds::kShmLongStep);
    if (end) arrays::make_private(call.out.dense() + end - size, size);
  }
}

// Each rank reduces its own part, a piece at a time. A step buffer has a cell for each rank's
// piece. The owner of a piece writes the result over the cells that it has just read, so a cache
// line carries data both ways. It does so even where nobody wants it, for the reason that `take`
// gives.
Task ShmBackend::reduce_staged(Call& call) {
  const Plan& plan = context_.plan;
  const bool scattered = call.kind == Kind::kReduceScatter;
  for (size_t at = 0; at < plan.longest; at += cell_) {
    if (at || !plan.prestaged) {
      stage_for_owners(call, at, cell_, [&](int r) { return plan.send[r]; });
      co_await exchange_.step(call);
    }
    std::byte* const cells = exchange_.from(rank_);

    if (const Part mine = plan.send[rank_].piece(at, cell_); mine.size) {
      const size_t offset = scattered ? at : mine.offset;
      size_t target_count = 0;
      if (call.out) targets_[target_count++] = call.out.target(offset, cells + rank_ * cell_);
      for (int r = 0; r < size_; ++r) {
        std::byte* theirs = exchange_.from(r) + rank_ * cell_;
        context_.sources[r] = r == rank_ ? call.in.source(mine.offset, mine.size, theirs) : theirs;
        if (r != rank_) targets_[target_count++] = theirs;
      }
      context_.reduce(call, {targets_.data(), target_count}, context_.sources, mine.size);
      if (call.out) call.out.write(offset, mine.size, targets_[0]);
    }
    if (scattered) continue;

    co_await exchange_.step(call);
    for (int r = 0; r < size_ && call.out; ++r) {
      const Part piece = plan.send[r].piece(at, cell_);
      if (r != rank_) unstage(cells + r * cell_, call.out, piece, false);
    }
  }
}

// broadcast, allgather and gather: a step buffer holds one piece, for whoever wants it.
Task ShmBackend::gather(Call& call) {
  const Plan& plan = context_.plan;
  const auto& parts = plan.receive;
  const Part mine = {0, parts[rank_].size};
  const bool one_reader = size_ == 2 || call.kind == Kind::kGather;
  for (size_t at = 0; at < plan.longest; at += moved_step_) {
    const Part piece = mine.piece(at, moved_step_);
    if (at || !plan.prestaged) {
      if (is_wanted(call)) stage(call.in, piece, exchange_.next());
      co_await exchange_.step(call);
    }
    if (call.out) copy_part(call.in, piece, call.out, parts[rank_].offset + at, context_.scratch);
    for (int r = 0; r < size_ && call.out; ++r) {
      const Part theirs = parts[r].piece(at, moved_step_);
      if (r != rank_) unstage(exchange_.from(r), call.out, theirs, one_reader);
    }
  }
}

// scatter and alltoall: a step buffer has a cell for each rank.
Task ShmBackend::scatter(Call& call) {
  const Plan& plan = context_.plan;
  const auto part_from = [&](int r) {
    if (call.kind == Kind::kAlltoall) return plan.receive[r];
    return Part{0, r == call.root ? call.out.bytes() : 0};
  };
  for (size_t at = 0; at < plan.longest; at += moved_cell_) {
    if (at || !plan.prestaged) {
      if (call.in) stage_for_owners(call, at, moved_cell_, [&](int r) { return plan.send[r]; });
      co_await exchange_.step(call);
    }
    for (int r = 0; r < size_; ++r) {
      const Part piece = part_from(r).piece(at, moved_cell_);
      if (r != rank_) {
        unstage(exchange_.from(r) + rank_ * moved_cell_, call.out, piece, true);
      } else if (call.in) {
        copy_part(call.in, plan.send[r].piece(at, moved_cell_), call.out, piece.offset,
                  context_.scratch);
      }
    }
  }
}

}  // namespace commlib
