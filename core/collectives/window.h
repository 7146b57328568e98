#pragma once

#include <algorithm>
#include <span>

#include "collectives/plan.h"
#include "memory/peer_access.h"

namespace commlib {

// A shared tensor, as a peer reaches it. The bytes before and after its whole pages are staged:
// they lie in two buffers of its owner's AccessSlot.
struct Window {
  PeerAccess::Mapped tensor;
  Range body;
  std::byte* edges = nullptr;

  explicit operator bool() const { return edges; }

  // As much of `part` as lies in one piece.
  std::span<std::byte> first_piece(Part part) const {
    if (part.offset < body.begin) {
      return {edges + part.offset, std::min(part.size, body.begin - part.offset)};
    }
    if (part.offset >= body.end) return {tail() + (part.offset - body.end), part.size};
    return {tensor.data + part.offset, std::min(part.size, body.end - part.offset)};
  }

  // Passes each piece of `part`, and where it begins in `part`.
  void for_each_piece(Part part, auto visit) const {
    for (size_t at = 0; at < part.size;) {
      const std::span<std::byte> piece = first_piece(part.piece(at, part.size));
      visit(piece, at);
      at += piece.size();
    }
  }

  // Passes what `part` has of each edge, and where that is staged.
  void for_each_edge(Part part, auto visit) const {
    const size_t end = part.offset + part.size;
    if (const size_t last = std::min(end, body.begin); part.offset < last) {
      visit(Part{part.offset, last - part.offset}, edges + part.offset);
    }
    if (const size_t first = std::max(part.offset, body.end); first < end) {
      visit(Part{first, end - first}, tail() + (first - body.end));
    }
  }

 private:
  std::byte* tail() const { return edges + AccessSlot::kEdge; }
};

}  // namespace commlib
