#include "collectives/mapped_tensors.h"

#include "collectives/messages.h"
#include "collectives/thresholds.h"

namespace commlib {
namespace {

using thresholds::kMappedPiece;

bool is_gather(const Call& call) {
  return call.kind == Kind::kAllgather || call.kind == Kind::kGather;
}

bool is_read_by_peers(const Call& call, int rank) {
  if (call.kind == Kind::kBroadcast || call.kind == Kind::kScatter) return rank == call.root;
  return call.kind != Kind::kGather || rank != call.root;
}

// Where all ranks have as much to copy, each one reads. That leaves its output in its own cache.
bool is_written_by_peers(const Call& call, const Group& group, bool has_input) {
  switch (call.kind) {
    case Kind::kReduceScatter:
      return false;
    case Kind::kBroadcast:
    case Kind::kScatter:
      return group.rank != call.root;
    case Kind::kAllgather:
      return !has_input || !group.on_one_host();
    case Kind::kAlltoall:
      return !has_input;
    default:
      return true;
  }
}

// A needless write would take the line from the peers.
template <class T>
void publish(T& shared, const T& value) {
  if (!(shared == value)) shared = value;
}

}  // namespace

unsigned MappedTensors::offer(const Call& call, size_t inline_limit) {
  if (is_disabled_ || peers().empty() || call.kind >= Kind::kBarrier || call.error ||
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
  const auto is_large = [](size_t bytes, size_t inline_bytes) {
    return bytes >= thresholds::kMapped && bytes > inline_bytes;
  };
  const bool has_input = is_large(call.in.bytes(), inline_limit) &&
                         is_read_by_peers(call, group_.rank) && input_.begin(call.in, false);
  const bool wants_output =
      is_large(call.out.bytes(), inline_limit * (is_gather(call) ? group_.size : 1)) &&
      is_written_by_peers(call, group_, has_input);
  if (wants_output && call.is_reduction() && call.in.is_same(call.out)) {
    output_.begin_like(input_);
  } else if (wants_output) {
    output_.begin(call.out, true);
  }
  if (!has_input && !output_.offer()) return 0;

  AccessSlot& slot = access_.slot(group_.rank);
  publish(slot.input_in_output, input_in_output);
  if (output_.offer()) publish(slot.output, output_.offer());
  if (has_input) {
    publish(slot.input, input_.offer());
    const Window window = {{}, slot.input.readable, slot.input_edges};
    const auto stage = [&](Part edge, std::byte* to) { call.in.read(edge.offset, edge.size, to); };
    const Part whole = {0, call.in.bytes()};
    // No peer reads the part that this rank reduces.
    const bool skips = call.kind <= Kind::kReduce && group_.on_one_host();
    const Part own = skips ? reduced_by(group_.rank, group_.size, whole.size) : Part{};
    window.for_each_edge({0, own.offset}, stage);
    window.for_each_edge(whole.piece(own.offset + own.size, whole.size), stage);
  }
  return (has_input ? kInput : 0) | (output_.offer() ? kOutput : 0);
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
  streams_ = std::max(call.out.bytes(), call.in.bytes()) >= thresholds::kStreamed;
  is_open_ = true;
}

Window MappedTensors::own_output() const {
  return {{}, output_.offer().writable, access_.slot(group_.rank).output_edges};
}

void MappedTensors::expect(Part part) {
  const Range body = output_.offer().writable;
  if (!body.contains({part.offset, part.offset + part.size})) expected_.push_back(part);
}

void MappedTensors::close(const Call& call) {
  for (const Part part : expected_) {
    own_output().for_each_edge(
        part, [&](Part edge, std::byte* from) { call.out.write(edge.offset, edge.size, from); });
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

Window MappedTensors::open_window(int rank, const Offer& offer, Range body, std::byte* edges) {
  PeerAccess::Mapped tensor = access_.map(rank, offer);
  has_failed_ |= !tensor.entry;
  return tensor.entry ? Window{std::move(tensor), body, edges} : Window{};
}

const Window& MappedTensors::input(int rank) {
  if (AccessSlot& slot = access_.slot(rank); !inputs_[rank]) {
    inputs_[rank] = open_window(rank, slot.input, slot.input.readable, slot.input_edges);
  }
  return inputs_[rank];
}

const Window& MappedTensors::output(int rank) {
  if (AccessSlot& slot = access_.slot(rank); !outputs_[rank]) {
    outputs_[rank] = open_window(rank, slot.output, slot.output.writable, slot.output_edges);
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
  used_bytes_ += part.size;
  return first.data();
}

void MappedTensors::read(int rank, Part part, std::byte* to) {
  used_bytes_ += part.size;
  inputs_[rank].for_each_piece(
      part, [&](auto piece, size_t at) { std::memcpy(to + at, piece.data(), piece.size()); });
}

void MappedTensors::read(int rank, Part part, const View& to, size_t offset) {
  used_bytes_ += part.size;
  inputs_[rank].for_each_piece(part, [&](auto piece, size_t at) {
    write_part(kernels_, to, {offset + at, piece.size()}, piece.data(), streams_);
  });
}

void MappedTensors::write(int rank, Part part, const std::byte* from) {
  write_to_peers(part.size, [&] {
    outputs_[rank].for_each_piece(part, [&](auto piece, size_t at) {
      kernels_.copy(piece.data(), from + at, piece.size(), streams_);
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
  if (!has_input(from) || call.kind == Kind::kGather) return size;
  return call.kind == Kind::kBroadcast ? round_down(size / group_.local_size, 64) : 0;
}

Task MappedTensors::copy(Call& call, Part round, Scratch& scratch) {
  const int rank = group_.rank;
  const auto own_input = [&](size_t offset, size_t size) {
    return call.in.source(offset, size, call.in.dense() ? nullptr : scratch.reserve(kMappedPiece));
  };
  // A root that broadcasts in place has its result, and its memory may well be read-only.
  const bool is_in_place = call.kind == Kind::kBroadcast && call.in.is_same(call.out);
  // Each begins with itself, so that no two use one tensor at a time.
  for (int step = is_in_place; step < group_.size; ++step) {
    const int peer = (rank + step) % group_.size;
    const Route in = !step || carries(peer, rank) ? route(call, peer, rank) : Route{};
    const Route out = step && carries(rank, peer) ? route(call, rank, peer) : Route{};
    const Part incoming = Part{0, in.size}.piece(round.offset, round.size);
    const Part outgoing = Part{0, out.size}.piece(round.offset, round.size);
    const size_t given = step ? pushed_bytes(call, peer, rank, incoming.size) : 0;
    const Part pulled = incoming.piece(given, incoming.size);
    const Part pushed = outgoing.piece(0, pushed_bytes(call, rank, peer, outgoing.size));
    if (given) expect({in.to + incoming.offset, given});
    if ((step && pulled.size && !input(peer)) || (pushed.size && !output(peer))) co_return;
    for (size_t at = 0; at < std::max(pulled.size, pushed.size); at += kMappedPiece) {
      const Part pull = pulled.piece(at, kMappedPiece), push = pushed.piece(at, kMappedPiece);
      const Part target = {in.to + pull.offset, pull.size};
      if (pull.size && step) {
        read(peer, {in.from + pull.offset, pull.size}, call.out, target.offset);
      } else if (pull.size) {
        write_part(kernels_, call.out, target, own_input(in.from + pull.offset, pull.size),
                   streams_);
      }
      if (push.size) {
        write(peer, {out.to + push.offset, push.size},
              own_input(out.from + push.offset, push.size));
      }
      co_await confirmation(call);
    }
  }
}

}  // namespace commlib
