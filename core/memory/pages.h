// Mappings of whole pages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace commlib {

inline constexpr size_t kHugePage = 2 << 20;

size_t page_size();

// `unit` is a power of two.
constexpr uint64_t round_down(uint64_t value, uint64_t unit) { return value & ~(unit - 1); }
constexpr uint64_t round_up(uint64_t value, uint64_t unit) {
  return round_down(value + unit - 1, unit);
}

struct Unmap {
  size_t size;
  void operator()(std::byte* data) const;
};
using Mapping = std::unique_ptr<std::byte, Unmap>;

// These two are null, with errno set, if the kernel refuses. A large mapping is placed so that it
// can use huge pages: its address equals `offset` modulo their size.
Mapping map_file(int file, uint64_t offset, size_t size);
Mapping map_private(size_t size, uint64_t offset = 0);

// Puts pages in the place of those at `to`, in one step for all threads.
bool move_pages(std::byte* from, size_t size, std::byte* to);
bool move_pages(Mapping mapping, std::byte* to);

}  // namespace commlib
