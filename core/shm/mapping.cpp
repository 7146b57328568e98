#include "shm/mapping.h"

#include <fcntl.h>
#include <unistd.h>

namespace commlib {

Task share_memory(Node& node, const Group& group, Call& call, size_t size, Fd& memory) {
  const uint64_t channel = group.memory_channel(call.number);
  int first = 0;
  while (first != group.rank && !group.is_near(first)) ++first;

  if (first == group.rank) {
    memory = create_memory_file("commlib");
    if (!memory || ftruncate(memory.get(), static_cast<off_t>(size)) != 0) {
      throw_errno("create shared memory");
    }
    for (int r = first + 1; r < group.size; ++r) {
      if (!group.is_near(r)) continue;
      Fd copy = Fd::open([&] { return fcntl(memory.get(), F_DUPFD_CLOEXEC, 0); });
      if (!copy) throw_errno("share memory");
      node.send_memory(group.members[r], channel, std::move(copy));
    }
  } else {
    call.awaited = first;
    const int member = group.members[first];
    co_await call.fiber.until([&] { return !!(memory = node.take_memory(member, channel)); });
  }
}

Mapping map_shared(const Fd& memory, size_t size) {
  Mapping mapping = map_file(memory.get(), 0, size);
  if (!mapping) throw_errno("map shared memory");
  return mapping;
}

}  // namespace commlib
