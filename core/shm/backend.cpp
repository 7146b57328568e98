#include "shm/backend.h"

#include "collectives/messages.h"

namespace commlib {

namespace {

constexpr size_t kWorthAligning = 4 << 10;

}  // namespace

ShmBackend::ShmBackend(Context& context, ShmExchange& exchange, CmaAccess& cma, bool oversubscribed)
    : context_(context),
      mapped_(context.mapped),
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
      targets_(size_),
      taken_(size_) {}

Task ShmBackend::run(Call& call) {
  if (mapped_.is_open()) {
    if (!mapped_.has_misplaced_input(call)) return run_mapped(call);
    mapped_.withdraw();
    context_.plan.prestaged = false;
  }
  return direct_.accepts(call) ? run_direct(call) : run_staged(call);
}

bool ShmBackend::any_failed() const {
  for (int r = 0; r < size_; ++r) {
    if (exchange_.has_failed(r)) return true;
  }
  return false;
}

// A rank that cannot map a tensor leaves its work undone, and says so in the last step. That work
// is then staged. So a call needs no step to ask first.
Task ShmBackend::run_mapped(Call& call) {
  Plan& plan = context_.plan;
  if (direct_.accepts(call)) plan.prestaged = false;
  if (call.is_reduction()) {
    mapped_.map_all();
    co_await reduce(call);
    for (int r = 0; r < size_; ++r) {
      if (exchange_.has_failed(r)) continue;
      if (r != rank_ && mapped_.has_output(rank_)) mapped_.expect(plan.send[r]);
      plan.send[r].size = 0;
    }
  } else {
    co_await run_staged(call);
    for (size_t at = 0; at == 0 || at < plan.longest; at += thresholds::kMappedRound) {
      co_await mapped_.copy(call, {at, thresholds::kMappedRound}, context_.scratch);
      co_await exchange_.step(call, mapped_.has_failed());
    }
  }
  mapped_.close(call);
  if (!any_failed()) co_return;
  mapped_.disable();
  plan.prestaged = false;
  co_await run_staged(call);
}

Task ShmBackend::run_direct(Call& call) {
  bool done = false;
  co_await direct_.run(call, done);
  context_.plan.prestaged = false;
  if (!done) co_await run_staged(call);
}

Task ShmBackend::run_staged(Call& call) {
  if (call.is_reduction()) return reduce(call);
  const size_t longest = mapped_.is_open() ? longest_staged(call) : context_.plan.longest;
  if (!longest) return {};
  const bool is_split = call.kind == Kind::kScatter || call.kind == Kind::kAlltoall;
  return is_split ? scatter(call, longest) : gather(call, longest);
}

size_t ShmBackend::longest_staged(const Call& call) const {
  const Plan& plan = context_.plan;
  const auto is_staged_to = [&](int r) {
    return !mapped_.has_output(r) && (call.kind != Kind::kGather || r == call.root);
  };
  int receivers = 0;
  for (int r = 0; r < size_; ++r) receivers += is_staged_to(r);
  size_t longest = 0;
  for (int r = 0; r < size_; ++r) {
    if (mapped_.has_input(r) || receivers == is_staged_to(r)) continue;
    const size_t part = call.kind == Kind::kAlltoall  ? plan.longest
                        : call.kind == Kind::kScatter ? (r == call.root ? plan.longest : 0)
                                                      : plan.receive[r].size;
    longest = std::max(longest, part);
  }
  return longest;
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
    const bool is_carried = !call.is_reduction() && mapped_.carries(rank_, r);
    if (r == rank_ || is_carried) continue;
    stage(call.in, part_of(r).piece(at, cell), exchange_.next() + r * cell);
  }
}

// The step buffer is free during the agreement, which can then be the first step too.
void ShmBackend::prestage(const Call& call) {
  const size_t bytes = call.in.bytes();
  const auto rows_for = [&](int r) { return even_part(call.in, size_, r); };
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
  return size_ > 1 && call.is_read_by_peers(rank_);
}

// Each rank reduces its own part, a piece at a time, from and into the tensors that are mapped. For
// the others, a step buffer has a cell for each rank's piece. A call with any that is mapped ends
// with a step.
Task ShmBackend::reduce(Call& call) {
  const Plan& plan = context_.plan;
  const bool scattered = call.kind == Kind::kReduceScatter;
  bool stages_inputs = false, stages_outputs = false;
  for (int r = 0; r < size_; ++r) {
    stages_inputs |= !mapped_.has_input(r);
    stages_outputs |= !scattered && call.has_result(r) && !mapped_.has_output(r);
  }
  for (size_t at = 0; at < plan.longest; at += cell_) {
    if (stages_inputs && (at || !plan.prestaged)) {
      if (!mapped_.has_input(rank_)) {
        stage_for_owners(call, at, cell_, [&](int r) { return plan.send[r]; });
      }
      co_await exchange_.step(call);
    }
    std::byte* const cells = exchange_.from(rank_);
    if (const Part mine = plan.send[rank_].piece(at, cell_); mine.size && !mapped_.has_failed()) {
      const size_t offset = scattered ? at : mine.offset;
      if (mapped_.is_open()) {
        mapped_.write_to_peers(mine.size, [&] { reduce_piece(call, mine, offset); });
        co_await mapped_.confirmation(call);
      } else {
        reduce_piece(call, mine, offset);
      }
    }
    if (!stages_outputs) continue;

    co_await exchange_.step(call, mapped_.has_failed());
    for (int r = 0; r < size_ && call.out && !mapped_.has_output(rank_); ++r) {
      const Part piece = plan.send[r].piece(at, cell_);
      if (r != rank_ && !exchange_.has_failed(r))
        unstage(cells + r * cell_, call.out, piece, false);
    }
  }
  if (mapped_.is_open() && !stages_outputs) co_await exchange_.step(call, mapped_.has_failed());
}

// The result goes to `offset` of this rank's output. It is also written over the cells that have
// just been read, so a cache line carries data both ways. That is done even where nobody wants it,
// for the reason that `take` gives.
void ShmBackend::reduce_piece(const Call& call, Part piece, size_t offset) {
  const bool scattered = call.kind == Kind::kReduceScatter;
  std::byte* const own_cell = exchange_.from(rank_) + rank_ * cell_;
  const std::byte* const source = call.in.source(piece.offset, piece.size, own_cell);
  // A large result that stays here goes past the cache, by way of this rank's cell.
  const bool streams = scattered && mapped_.is_open() && call.in.bytes() >= thresholds::kStreamed;
  std::byte* target = nullptr;
  if (call.out) target = streams ? own_cell : call.out.target(offset, own_cell);
  // A mapped tensor's edges lie apart from the rest.
  for (size_t at = 0, size; at < piece.size; at += size) {
    const Part rest = piece.piece(at, piece.size);
    size = rest.size;
    const auto first_of = [&](const Window& window) {
      const std::span<std::byte> first = window.first_piece(rest);
      size = std::min(size, first.size());
      return first.data();
    };
    size_t target_count = 0, taken_count = 0;
    if (target) targets_[target_count++] = target + at;
    for (int r = 0; r < size_; ++r) {
      std::byte* const cell = exchange_.from(r) + rank_ * cell_ + at;
      if (r == rank_) {
        context_.sources[r] = source + at;
        continue;
      }
      context_.sources[r] = mapped_.has_input(r) ? first_of(mapped_.input(r)) : cell;
      if (mapped_.has_output(r)) {
        targets_[target_count++] = first_of(mapped_.output(r));
      } else if (!mapped_.has_input(r) || (!scattered && call.has_result(r))) {
        targets_[target_count++] = cell;
      }
      const bool is_overwritten = target_count && targets_[target_count - 1] == context_.sources[r];
      if (!is_overwritten) taken_[taken_count++] = context_.sources[r];
    }
    // A load or store that spans two cache lines takes twice as long.
    const size_t head = -reinterpret_cast<uintptr_t>(targets_[0]) % 64;
    if (mapped_.is_open() && head && head % call.in.shape().item() == 0 && size >= kWorthAligning)
      size = head;
    const ReadHints hints = mapped_.hints(call, {taken_.data(), taken_count});
    context_.reduce(call, {targets_.data(), target_count}, context_.sources, size, true, hints);
  }
  if (!target) return;
  write_part(context_.kernels, call.out, {offset, piece.size}, target,
             streams ? Copy::kStream : Copy::kPlain);
}

// broadcast, allgather and gather: a step buffer holds one piece, for whoever wants it.
Task ShmBackend::gather(Call& call, size_t longest) {
  const Plan& plan = context_.plan;
  const auto& parts = plan.receive;
  const Part mine = {0, parts[rank_].size};
  const bool one_reader = size_ == 2 || call.kind == Kind::kGather;
  for (size_t at = 0; at < longest; at += moved_step_) {
    const Part piece = mine.piece(at, moved_step_);
    if (at || !plan.prestaged) {
      if (is_wanted(call) && !mapped_.has_input(rank_)) stage(call.in, piece, exchange_.next());
      co_await exchange_.step(call);
    }
    if (call.out && !mapped_.is_open()) {
      copy_part(call.in, piece, call.out, parts[rank_].offset + at, context_.scratch);
    }
    for (int r = 0; r < size_ && call.out; ++r) {
      const Part theirs = parts[r].piece(at, moved_step_);
      if (r == rank_ || mapped_.carries(r, rank_)) continue;
      unstage(exchange_.from(r), call.out, theirs, one_reader);
    }
  }
}

// scatter and alltoall: a step buffer has a cell for each rank.
Task ShmBackend::scatter(Call& call, size_t longest) {
  const Plan& plan = context_.plan;
  const auto part_from = [&](int r) {
    if (call.kind == Kind::kAlltoall) return plan.receive[r];
    return Part{0, r == call.root ? call.out.bytes() : 0};
  };
  for (size_t at = 0; at < longest; at += moved_cell_) {
    if (at || !plan.prestaged) {
      if (call.in) stage_for_owners(call, at, moved_cell_, [&](int r) { return plan.send[r]; });
      co_await exchange_.step(call);
    }
    for (int r = 0; r < size_; ++r) {
      const Part piece = part_from(r).piece(at, moved_cell_);
      if (r != rank_ && !mapped_.carries(r, rank_)) {
        unstage(exchange_.from(r) + rank_ * moved_cell_, call.out, piece, true);
      } else if (r == rank_ && call.in && !mapped_.is_open()) {
        copy_part(call.in, plan.send[r].piece(at, moved_cell_), call.out, piece.offset,
                  context_.scratch);
      }
    }
  }
}

}  // namespace commlib
