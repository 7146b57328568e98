#include "collectives/messages.h"

#include "collectives/thresholds.h"

namespace commlib {

using thresholds::kChunk;

Task transfer(Transport& transport, Call& call, uint64_t tag, Flow outgoing, Flow incoming,
              Scratch& scratch) {
  const auto is_packed = [](const Flow& flow) { return flow.part.size && !flow.view->dense(); };
  std::byte* packed = nullptr;
  std::byte* unpacked = nullptr;
  if (is_packed(outgoing) || is_packed(incoming)) {
    packed = scratch.reserve(2 * kChunk);
    unpacked = packed + kChunk;
  }
  Transfer sending, receiving;
  for (size_t at = 0; at < std::max(outgoing.part.size, incoming.part.size); at += kChunk) {
    const Part out = outgoing.part.piece(at, kChunk), in = incoming.part.piece(at, kChunk);
    if (in.size) {
      post_receive(transport, receiving, incoming.peer, tag,
                   incoming.view->target(in.offset, in.size, unpacked), in.size, true);
    }
    if (out.size) {
      post_send(transport, sending, outgoing.peer, tag,
                outgoing.view->source(out.offset, out.size, packed), out.size, true, true);
    }
    if (in.size) {
      co_await completion(call, receiving);
      incoming.view->write(in.offset, in.size, receiving.data);
    }
    if (out.size) co_await completion(call, sending);
  }
}

Task read_cma(CmaAccess& cma, Call& call, CmaRegion region, size_t offset, Flow incoming,
              Scratch& scratch, bool& ok) {
  const View& view = *incoming.view;
  const size_t step = view.dense() ? thresholds::kShmLongStep : kChunk;
  std::byte* unpacked = view.dense() ? nullptr : scratch.reserve(step);
  ok = true;
  for (size_t at = 0; at < incoming.part.size; at += step) {
    const Part piece = incoming.part.piece(at, step);
    std::byte* to = view.target(piece.offset, piece.size, unpacked);
    if (!(ok = cma.read(incoming.peer, region, offset + at, to, piece.size))) co_return;
    view.write(piece.offset, piece.size, to);
    co_await call.fiber.until([] { return true; });
  }
}

void write_part(const KernelSet& kernels, const View& to, Part part, const std::byte* from,
                Copy how) {
  std::byte* const target = to.contiguous(part.offset, part.size);
  if (!target) return to.write(part.offset, part.size, from);
  if (target != from) kernels.copy(target, from, part.size, how);
}

void copy_part(const View& from, Part part, const View& to, size_t offset, Scratch& scratch) {
  if (from.is_same(to) && part.offset == offset) return;
  std::byte* packed = from.dense() ? nullptr : scratch.reserve(kChunk);
  for (size_t at = 0; at < part.size; at += kChunk) {
    const Part piece = part.piece(at, kChunk);
    to.write(offset + at, piece.size, from.source(piece.offset, piece.size, packed));
  }
}

}  // namespace commlib
