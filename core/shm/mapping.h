#pragma once

#include <cstddef>
#include <memory>

#include "collectives/call.h"
#include "control/group.h"
#include "control/node.h"
#include "memory/pages.h"

namespace commlib {

// Gives the same `size` zeroed bytes to all the near ranks of `group`, which must all be in `call`.
// The first of them makes the memory, and must stay in the job until the others have it. It has no
// name, so nothing can leak and the size of /dev/shm does not matter.
Task share_memory(Node& node, const Group& group, Call& call, size_t size, Fd& memory);

Mapping map_shared(const Fd& memory, size_t size);

}  // namespace commlib
