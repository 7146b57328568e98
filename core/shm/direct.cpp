#include "shm/direct.h"

#include "collectives/messages.h"

namespace commlib {
namespace {

bool is_split_by_rank(const Call& call) {
  return call.kind == Kind::kScatter || call.kind == Kind::kAlltoall ||
         call.kind == Kind::kReduceScatter;
}

}  // namespace

// Several readers of one tensor would queue for its pages, and staging serves them with one copy.
bool DirectReads::serves(const Call& call) const {
  if (!works_ || context_.size == 1) return false;
  if (is_split_by_rank(call) || call.kind == Kind::kGather) return true;
  return context_.size == 2 && (call.kind == Kind::kBroadcast || call.kind == Kind::kAllgather);
}

bool DirectReads::all_have_offered(const Call& call) const {
  if (call.is_from_root()) return static_cast<bool>(exchange_.region_of(call.root));
  for (int r = 0; r < context_.size; ++r) {
    if (!exchange_.region_of(r)) return false;
  }
  return true;
}

Task DirectReads::run(Call& call, bool& done) {
  const Plan& plan = context_.plan;
  const auto offer_input = [&] {
    offer(call.in.dense(), [&](int r) { return is_split_by_rank(call) ? plan.send[r] : Part{}; });
  };
  if (!plan.prestaged || !all_have_offered(call)) {
    offer_input();
    co_await exchange_.step(call);
    if (!all_have_offered(call)) co_return;
  }
  // After each round, the ranks tell each other how it went. That follows the offsets.
  const size_t status_offset = context_.size * sizeof(uint64_t);
  const size_t length = thresholds::share(thresholds::kDirectRound, context_.size);
  for (size_t at = 0; at < plan.longest && works_; at += length) {
    bool ok = true;
    // Named, because GCC 12 destroys the operand of `co_await (c ? f() : g())` twice.
    Task round =
        call.is_reduction() ? reduce(call, {at, length}, ok) : move(call, {at, length}, ok);
    co_await round;
    if (at + length < plan.longest) offer_input();
    exchange_.next()[status_offset] = std::byte{ok};
    co_await exchange_.step(call);
    for (int r = 0; r < context_.size; ++r)
      works_ &= exchange_.from(r)[status_offset] == std::byte{true};
  }
  done = works_;
}

Task DirectReads::move(Call& call, Part round, bool& ok) {
  const int rank = context_.rank;
  // Each begins with itself, so that no two read one process at a time.
  for (int step = 0; step < context_.size && call.out && ok; ++step) {
    const int r = (rank + step) % context_.size;
    const Part whole = call.kind == Kind::kScatter ? Part{0, r == call.root ? call.out.bytes() : 0}
                                                   : context_.plan.receive[r];
    const Part part = whole.piece(round.offset, round.size);
    if (!part.size) continue;
    const size_t from = offset_from(r) + round.offset;
    if (r == rank) {
      copy_part(call.in, {from, part.size}, call.out, part.offset, context_.scratch);
    } else {
      co_await read_cma(cma_, call, exchange_.region_of(r), from, {&call.out, part, r},
                        context_.scratch, ok);
    }
  }
}

Task DirectReads::reduce(Call& call, Part round, bool& ok) {
  const int rank = context_.rank, size = context_.size;
  const Part mine = context_.plan.send[rank].piece(round.offset, round.size);
  const size_t cell = thresholds::share(thresholds::kShmStep, size);
  std::byte* const cells = context_.scratch.reserve(size * cell);
  for (size_t at = 0; at < mine.size; at += cell) {
    const Part piece = mine.piece(at, cell);
    for (int step = 1; step < size; ++step) {
      const int r = (rank + step) % size;
      ok = cma_.read(r, exchange_.region_of(r), piece.offset, cells + r * cell, piece.size);
      if (!ok) co_return;
      context_.sources[r] = cells + r * cell;
    }
    context_.sources[rank] = call.in.dense() + piece.offset;
    std::byte* const target = call.out.target(round.offset + at, cells + rank * cell);
    context_.reduce(call, {&target, 1}, context_.sources, piece.size);
    call.out.write(round.offset + at, piece.size, target);
    co_await call.fiber.until([] { return true; });
  }
}

}  // namespace commlib
