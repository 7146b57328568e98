// The process's arrays from `empty`. One call of it makes one mapping, with a part for each rank.
#pragma once

#include <cstdint>

#include "base/view.h"
#include "shm/mapping.h"

namespace commlib::arrays {

// A place names a byte in a way that holds on every rank: which of its communicator's mappings,
// counted from one, and an offset into it. It is never zero.
inline constexpr int kOffsetBits = 42;
constexpr int64_t mapping_of(int64_t place) { return place >> kOffsetBits; }

// Maps the `size` bytes of `memory` until remove(), and returns the address of this rank's part.
void* add(const Fd& memory, size_t size, Part own, uint64_t group, uint64_t serial);
void remove(void* data);
// Moves these bytes of an array to pages that no other process maps. They keep their address and
// their values, and other threads may go on using the array meanwhile.
void make_private(std::byte* data, size_t size);
// Zero unless `view` is dense, and lies in an array of `group`.
int64_t place_of(const View& view, uint64_t group);

}  // namespace commlib::arrays
