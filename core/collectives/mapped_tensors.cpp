#include "collectives/mapped_tensors.h"

#include "collectives/messages.h"
#include "collectives/thresholds.h"

namespace commlib {
namespace {

using thresholds::kMappedPiece;

bool is_gather(const Call& call) {
  return call.kind == Kind::kAllgather || call.kind == Kind::kGather;
}

bool is_written_by_peers(const Call& call, int rank) {
  if (call.is_from_root()) return rank != call.root;
  return call.kind != Kind::kReduceScatter;
}

bool is_allreduce_of_pages(const Call& call) {
  const auto address = [](const View& view) { return reinterpret_cast<uintptr_t>(view.dense()); };
  return call.kind == Kind::kAllreduce &&
         !((address(call.in) | address(call.out) | call.in.bytes()) & (page_size() - 1));
}

// A part of the input that no peer reads, if that is known before the agreement.
Part part_that_stays(const Call& call, const Group& group) {
  if (!group.on_one_host()) return {};
  if (call.kind <= Kind::kReduce) return reduced_by(group.rank, group.size, call.in.bytes());
  const bool is_split = divides_rows(call.kind) || call.kind == Kind::kAlltoall;
  return is_split && call.splits.empty() ? even_part(call.in, group.size, group.rank) : Part{};
}

// A needless write would take the line from the peers.
template <class T>
void publish(T& shared, const T& value) {
  if (!(shared == value)) shared = value;
}

}  // namespace

unsigned MappedTensors::offer(const Call& call, size_t inline_limit) {
  if (is_disabled_ || peers().empty() || !has_plan(call.kind) || call.error ||
      call.options.agree_only || call.device) {
    return 0;
  }
  // Peers would write over an input that has yet to be moved aside. A gather in place is the
  // exception, if its input turns out to be where it belongs.
  int64_t input_in_output = -1;
  if (call.output_spoils_input()) {
    if (!is_gather(call) || !call.in.dense() || !call.out.dense()) return 0;
    if ((input_in_output = call.in.dense() - call.out.dense()) < 0) return 0;
  }
  const size_t least = is_allreduce_of_pages(call) ? thresholds::kMappedPages : thresholds::kMapped;
  const auto is_large = [&](size_t bytes, size_t inline_bytes) {
    return bytes >= least && bytes > inline_bytes;
  };
  const bool has_output =
      is_large(call.out.bytes(), inline_limit * (is_gather(call) ? group_.size : 1)) &&
      is_written_by_peers(call, group_.rank) && output_.begin(call.out);
  // Where all ranks have as much to copy, each one writes, which is the faster way.
  const bool is_even = call.kind == Kind::kAllgather || call.kind == Kind::kAlltoall;
  const bool wants_input = is_large(call.in.bytes(), inline_limit) &&
                           call.is_read_by_peers(group_.rank) && !(is_even && has_output);
  if (wants_input && call.is_reduction() && call.in.is_same(call.out)) {
    input_.begin_like(output_);
  } else if (wants_input) {
    input_.begin(call.in);
  }
  const bool has_input = static_cast<bool>(input_.offer());
  if (!has_input && !has_output) return 0;

  AccessSlot& slot = access_.slot(group_.rank);
  publish(slot.input_in_output, input_in_output);
  if (has_output) publish(slot.output, output_.offer());
  if (has_input) {
    publish(slot.input, input_.offer());
    const Window window = {{}, slot.input.body, slot.input_edges};
    const auto stage = [&](Part edge, std::byte* to) {
      kernels_.copy(to, call.in.dense() + edge.offset, edge.size, Copy::kPlain);
    };
    const Part whole = {0, call.in.bytes()};
    const Part own = part_that_stays(call, group_);
    window.for_each_edge({0, own.offset}, stage);
    window.for_each_edge(whole.piece(own.offset + own.size, whole.size), stage);
  }
  return (has_input ? kInput : 0) | (has_output ? kOutput : 0);
}

bool MappedTensors::has_misplaced_input(const Call& call) const {
  for (int r = 0; r < group_.size && is_gather(call); ++r) {
    const int64_t place = plan_.offers[r] ? access_.slot(r).input_in_output : -1;
    if (place >= 0 && place != static_cast<int64_t>(plan_.receive[r].offset)) return true;
  }
  return false;
}

void MappedTensors::open(const Call& call) {
  inputs_.resize(group_.size);
  outputs_.resize(group_.size);
  const size_t bytes = std::max(call.out.bytes(), call.in.bytes());
  const bool is_for_all = call.kind == Kind::kBroadcast || call.kind == Kind::kAllgather;
  reading_ = copy_for(bytes, is_for_all && peers().size() > 1 ? Copy::kPlain : Copy::kTake);
  writing_ = copy_for(bytes, Copy::kPush);
  is_open_ = true;
}

// In place, a cache line carries an edge's input one way and its result the other.
std::byte* MappedTensors::output_edges(int rank) const {
  AccessSlot& slot = access_.slot(rank);
  return has_input(rank) && slot.input == slot.output ? slot.input_edges : slot.output_edges;
}

void MappedTensors::expect(Part part) {
  const Range body = output_.offer().body;
  if (!body.contains({part.offset, part.offset + part.size})) expected_.push_back(part);
}

void MappedTensors::close(const Call& call) {
  for (const Part part : expected_) {
    const Window window = {{}, output_.offer().body, output_edges(group_.rank)};
    window.for_each_edge(part, [&](Part edge, std::byte* from) {
      write_part(kernels_, call.out, edge, from, Copy::kTake);
    });
  }
  withdraw();
}

void MappedTensors::withdraw() {
  input_.end();
  output_.end();
  if (!std::exchange(is_open_, false)) return;
  inputs_.clear();
  outputs_.clear();
  expected_.clear();
  PeerAccess::count(std::exchange(used_bytes_, 0));
}

void MappedTensors::disable() {
  withdraw();
  is_disabled_ = true;
  has_failed_ = false;
}

void MappedTensors::revoke() {
  input_.revoke();
  output_.revoke();
  withdraw();
}

Window MappedTensors::open_window(int rank, const Offer& offer, std::byte* edges) {
  PeerAccess::Mapped tensor = access_.map(rank, offer);
  has_failed_ |= !tensor.entry;
  return tensor.entry ? Window{std::move(tensor), offer.body, edges} : Window{};
}

const Window& MappedTensors::input(int rank) {
  if (AccessSlot& slot = access_.slot(rank); !inputs_[rank]) {
    inputs_[rank] = open_window(rank, slot.input, slot.input_edges);
  }
  return inputs_[rank];
}

const Window& MappedTensors::output(int rank) {
  if (AccessSlot& slot = access_.slot(rank); !outputs_[rank]) {
    outputs_[rank] = open_window(rank, slot.output, output_edges(rank));
  }
  return outputs_[rank];
}

bool MappedTensors::map_all() {
  for (const int r : peers()) {
    if (has_input(r)) input(r);
    if (has_output(r)) output(r);
  }
  return !has_failed_;
}

const std::byte* MappedTensors::source(int rank, Part part, std::byte* scratch) {
  if (!part.size) return scratch;
  const std::span<std::byte> first = inputs_[rank].first_piece(part);
  if (first.size() < part.size) {
    read(rank, part, scratch);
    return scratch;
  }
  write_to_peers(part.size, [&] {
    // It takes the lines over, as a reduction with hints() would.
    if (reading_ == Copy::kTake) kernels_.copy(first.data(), first.data(), part.size);
  });
  return first.data();
}

ReadHints MappedTensors::hints(const Call& call,
                               std::span<const std::byte* const> only_read) const {
  if (!is_open_) return {};
  return {only_read.data(), reading_ == Copy::kTake ? static_cast<int>(only_read.size()) : 0,
          call.in.bytes() >= thresholds::kPrefetched};
}

void MappedTensors::read(int rank, Part part, std::byte* to) {
  write_to_peers(part.size, [&] {
    inputs_[rank].for_each_piece(part, [&](auto piece, size_t at) {
      kernels_.copy(to + at, piece.data(), piece.size(), reading_);
    });
  });
}

void MappedTensors::read(int rank, Part part, const View& to, size_t offset) {
  write_to_peers(part.size, [&] {
    inputs_[rank].for_each_piece(part, [&](auto piece, size_t at) {
      write_part(kernels_, to, {offset + at, piece.size()}, piece.data(), reading_);
    });
  });
}

void MappedTensors::write(int rank, Part part, const std::byte* from) {
  write_to_peers(part.size, [&] {
    outputs_[rank].for_each_piece(part, [&](auto piece, size_t at) {
      kernels_.copy(piece.data(), from + at, piece.size(), writing_);
    });
  });
}

// One of the two is this rank.
MappedTensors::Route MappedTensors::route(const Call& call, int from, int to) const {
  switch (call.kind) {
    case Kind::kScatter:
      return from == call.root ? Route{plan_.send[to].offset, 0, plan_.send[to].size} : Route{};
    case Kind::kAlltoall:
      if (to != group_.rank)
        return {plan_.send[to].offset, plan_.in_output[to], plan_.send[to].size};
      return {plan_.in_input[from], plan_.receive[from].offset, plan_.receive[from].size};
    case Kind::kGather:
      if (to != call.root) return {};
      [[fallthrough]];
    default:
      return {0, plan_.receive[from].offset, plan_.receive[from].size};
  }
}

// The sender copies this much from the start of a part, and the receiver the rest. Where either
// could copy all, they share so that every rank has as much to do.
size_t MappedTensors::pushed_bytes(const Call& call, int from, int to, size_t size) const {
  if (!has_output(to)) return 0;
  if (!has_input(from)) return size;
  if (call.kind == Kind::kBroadcast) return round_down(size / group_.local_size, 64);
  return call.kind == Kind::kScatter ? 0 : size;
}

Task MappedTensors::copy(Call& call, Part round, Scratch& scratch) {
  const int rank = group_.rank;
  const auto own_input = [&](Part part) {
    return call.in.source(part.offset, part.size,
                          call.in.dense() ? nullptr : scratch.reserve(kMappedPiece));
  };
  // A root that broadcasts in place has its result, and its memory may well be read-only.
  const bool is_in_place = call.kind == Kind::kBroadcast && call.in.is_same(call.out);
  // A piece at a time for all ranks, so that an input that goes to several is read only once.
  for (size_t at = 0; at < std::min(round.size, plan_.longest - round.offset); at += kMappedPiece) {
    // Each begins with itself, so that no two use one tensor at a time.
    for (int step = is_in_place; step < group_.size; ++step) {
      const int peer = (rank + step) % group_.size;
      const Route in = !step || carries(peer, rank) ? route(call, peer, rank) : Route{};
      const Route out = step && carries(rank, peer) ? route(call, rank, peer) : Route{};
      const Part incoming = Part{0, in.size}.piece(round.offset, round.size);
      const Part outgoing = Part{0, out.size}.piece(round.offset, round.size);
      const size_t given = step ? pushed_bytes(call, peer, rank, incoming.size) : 0;
      const size_t to_give = pushed_bytes(call, rank, peer, outgoing.size);
      const Part pull = incoming.piece(given, incoming.size).piece(at, kMappedPiece);
      const Part push = outgoing.piece(0, to_give).piece(at, kMappedPiece);
      if (given && !at) expect({in.to + incoming.offset, given});
      if ((step && pull.size && !input(peer)) || (push.size && !output(peer))) co_return;
      const Part source = {in.from + pull.offset, pull.size},
                 target = {in.to + pull.offset, pull.size};
      if (pull.size && step) {
        read(peer, source, call.out, target.offset);
      } else if (pull.size) {
        write_part(kernels_, call.out, target, own_input(source), writing_);
      }
      if (push.size) {
        write(peer, {out.to + push.offset, push.size},
              own_input({out.from + push.offset, push.size}));
      }
    }
    co_await confirmation(call);
  }
}

}  // namespace commlib
