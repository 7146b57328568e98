#include "memory/pages.h"

#include <sys/mman.h>
#include <unistd.h>

namespace commlib {
namespace {

Mapping map_aligned(size_t size, uint64_t offset, int flags, int file) {
  const auto map = [&](void* place, int how) {
    void* data = mmap(place, size, PROT_READ | PROT_WRITE, flags | how, file,
                      static_cast<off_t>(file < 0 ? 0 : offset));
    return Mapping(data == MAP_FAILED ? nullptr : static_cast<std::byte*>(data), {size});
  };
  if (size < kHugePage) return map(nullptr, 0);
  void* reserved = mmap(nullptr, size + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (reserved == MAP_FAILED) return {};
  auto* room = static_cast<std::byte*>(reserved);
  const size_t before = (offset - reinterpret_cast<uintptr_t>(room)) % kHugePage;
  Mapping mapping = map(room + before, MAP_FIXED);
  if (!mapping) {
    munmap(room, size + kHugePage);
    return {};
  }
  if (before) munmap(room, before);
  munmap(room + before + size, kHugePage - before);
  madvise(mapping.get(), size, MADV_HUGEPAGE);
  return mapping;
}

}  // namespace

size_t page_size() {
  static const auto size = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return size;
}

void Unmap::operator()(std::byte* data) const { munmap(data, size); }

Mapping map_file(int file, uint64_t offset, size_t size) {
  return map_aligned(round_up(size, page_size()), offset, MAP_SHARED, file);
}

Mapping map_private(size_t size, uint64_t offset) {
  return map_aligned(round_up(size, page_size()), offset, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

bool move_pages(std::byte* from, size_t size, std::byte* to) {
  return mremap(from, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, to) != MAP_FAILED;
}

bool move_pages(Mapping mapping, std::byte* to) {
  if (!mapping || !move_pages(mapping.get(), mapping.get_deleter().size, to)) return false;
  static_cast<void>(mapping.release());
  return true;
}

}  // namespace commlib
