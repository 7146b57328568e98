// Whether pages can be replaced by others without anyone noticing.
#pragma once

#include <cstddef>

namespace commlib {

// No file is behind them, and no other process shares them.
bool is_private_anonymous(std::byte* pages, size_t size);

// Why they have to stay, or null. A device that had registered them would go on using the old ones.
const char* reason_to_keep(std::byte* pages, size_t size);

}  // namespace commlib
