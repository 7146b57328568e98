#include "shm/arrays.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>

namespace commlib::arrays {
namespace {

struct Array {
  Mapping mapping;
  std::byte* own;
  // Of this rank's part, until it takes that part's place. It is made beforehand, so that an array
  // holds no descriptor, and a failure needs no more address space.
  Mapping copy_on_write;
  uint64_t group;
  int64_t first_place;
};

// By the mapping's start, last first. Never destroyed: arrays may outlive static destructors.
auto& registry() {
  static auto* arrays = new std::map<const std::byte*, Array, std::greater<>>;
  return *arrays;
}

// The caller holds the fork mutex.
auto find(const std::byte* data) {
  const auto found = registry().lower_bound(data);
  const bool inside =
      found != registry().end() && data < found->first + found->second.mapping.get_deleter().size;
  return inside ? found : registry().end();
}

}  // namespace

void* add(const Fd& memory, size_t size, Part own, uint64_t group, uint64_t serial) {
  Mapping mapping = map_shared(memory, size), copy_on_write = map_copy_on_write(memory, own);
  const std::lock_guard lock(fork_mutex());
  std::byte* start = mapping.get();
  // An array that a place cannot name still works, through staging.
  const bool named = !(serial >> (63 - kOffsetBits)) && !(size >> kOffsetBits);
  const int64_t place = named ? static_cast<int64_t>(serial << kOffsetBits) : 0;
  registry().emplace(
      start, Array{std::move(mapping), start + own.offset, std::move(copy_on_write), group, place});
  return start + own.offset;
}

void remove(void* data) {
  std::unique_lock lock(fork_mutex());
  const auto found = find(static_cast<std::byte*>(data));
  if (found == registry().end()) return;
  const auto removed = registry().extract(found);
  lock.unlock();  // unmapping takes a while
}

void make_private(std::byte* data, size_t size) {
  const std::lock_guard lock(fork_mutex());
  Array& array = find(data)->second;
  if (array.copy_on_write) {
    const size_t length = array.copy_on_write.get_deleter().size;
    // In one step, so that no write of another thread falls between a copy and the switch.
    if (mremap(array.copy_on_write.release(), length, length, MREMAP_MAYMOVE | MREMAP_FIXED,
               array.own) == MAP_FAILED) {
      // Only at the kernel's limit on mappings. To go on would risk wrong numbers.
      std::perror("commlib: cannot take an array out of shared memory");
      std::abort();
    }
  }
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  for (size_t at = 0; at < size; at += page - reinterpret_cast<uintptr_t>(data + at) % page) {
    auto* byte = reinterpret_cast<volatile unsigned char*>(data + at);
    *byte = *byte;  // the kernel copies the page
  }
}

int64_t place_of(const View& view, uint64_t group) {
  if (!view.dense()) return 0;
  const std::lock_guard lock(fork_mutex());
  const auto found = find(view.dense());
  if (found == registry().end()) return 0;
  const auto& [start, array] = *found;
  const size_t offset = view.dense() - start;
  const bool inside = offset + view.bytes() <= array.mapping.get_deleter().size;
  return inside && array.group == group && array.first_place ? array.first_place + offset : 0;
}

}  // namespace commlib::arrays
