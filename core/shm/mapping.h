#pragma once

#include <cstddef>
#include <memory>

#include "collectives/call.h"
#include "collectives/plan.h"
#include "control/group.h"
#include "control/node.h"

namespace commlib {

struct Unmap {
  size_t size;
  void operator()(std::byte* data) const;
};
using Mapping = std::unique_ptr<std::byte, Unmap>;

// Gives the same `size` zeroed bytes to all the near ranks of `group`, which must all be in `call`.
// The first of them makes the memory, and must stay in the job until the others have it. It has no
// name, so nothing can leak and the size of /dev/shm does not matter.
Task share_memory(Node& node, const Group& group, Call& call, size_t size, Fd& memory);

Mapping map_shared(const Fd& memory, size_t size);
// Each page shows the shared memory until it is first written through this mapping.
Mapping map_copy_on_write(const Fd& memory, Part part);

}  // namespace commlib
