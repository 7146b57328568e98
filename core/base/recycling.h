// Memory for what comes and goes with each call. Each thread keeps some freed blocks, which keeps
// the allocator off the latency path.
#pragma once

#include <cstddef>

namespace commlib {

void* allocate_block(size_t size);
// Any thread may free it.
void free_block(void* block, size_t size);

// A base for objects that live in such blocks.
struct Recycled {
  static void* operator new(size_t size) { return allocate_block(size); }
  static void operator delete(void* block, size_t size) { free_block(block, size); }
};

}  // namespace commlib
