#include "shm/mapping.h"

#include <fcntl.h>
#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace commlib {
namespace {

Mapping map_part(const Fd& memory, Part part, int flags) {
  void* data = mmap(nullptr, part.size, PROT_READ | PROT_WRITE, flags, memory.get(),
                    static_cast<off_t>(part.offset));
  if (data == MAP_FAILED) throw_errno("map shared memory");
  return Mapping(static_cast<std::byte*>(data), {part.size});
}

}  // namespace

void Unmap::operator()(std::byte* data) const { munmap(data, size); }

Task share_memory(Node& node, const Group& group, Call& call, size_t size, Fd& memory) {
  const uint64_t channel = group.memory_channel(call.number);
  int first = 0;
  while (first != group.rank && !group.is_near(first)) ++first;

  if (first == group.rank) {
    // By its number, because the oldest C library that we support has no wrapper.
    memory = Fd::open([] { return int(syscall(SYS_memfd_create, "commlib", MFD_CLOEXEC)); });
    if (!memory || ftruncate(memory.get(), static_cast<off_t>(size)) != 0) {
      throw_errno("create shared memory");
    }
    for (int r = first + 1; r < group.size; ++r) {
      if (!group.is_near(r)) continue;
      Fd copy = Fd::open([&] { return fcntl(memory.get(), F_DUPFD_CLOEXEC, 0); });
      if (!copy) throw_errno("share memory");
      node.dial(group.members[r], Purpose::kMemory, channel, std::move(copy));
    }
  } else {
    call.awaited = first;
    const int member = group.members[first];
    co_await call.fiber.until([&] { return !!(memory = node.take(member, channel)); });
  }
}

Mapping map_shared(const Fd& memory, size_t size) {
  Mapping mapping = map_part(memory, {0, size}, MAP_SHARED);
  madvise(mapping.get(), size, MADV_HUGEPAGE);  // granted only where the host's settings allow
  return mapping;
}

Mapping map_copy_on_write(const Fd& memory, Part part) {
  return map_part(memory, part, MAP_PRIVATE | MAP_NORESERVE);
}

}  // namespace commlib
