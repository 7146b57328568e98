#include "base/recycling.h"

#include <bit>
#include <new>

namespace commlib {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr int kKept = 0;  // recycling would hide a use after free
#else
constexpr int kKept = 128;  // enough for a stream of messages each way
#endif

// Small blocks have the sizes that glibc gives with no waste: 8 more than a multiple of 16. Larger
// ones have four sizes for each power of two, and the largest are not kept.
constexpr size_t kSmallBins = 64, kLargestSmall = 16 * kSmallBins - 8, kLargestKept = 32 << 10;

struct SizeClass {
  size_t bin, bytes;
};

constexpr SizeClass class_of(size_t size) {
  if (size <= kLargestSmall) return {(size + 7) / 16, (size + 7) / 16 * 16 + 8};
  const size_t shift = std::bit_width(size - 1) - 3, steps = ((size - 1) >> shift) + 1;
  return {kSmallBins + 4 * (shift - 7) + steps - 8, steps << shift};
}

struct FreeBlock {
  FreeBlock* next;
};

// Trivially destructible, so that calls from exit handlers still find it.
thread_local struct {
  struct {
    FreeBlock* first;
    int count;
  } bins[class_of(kLargestKept).bin + 1];
  bool has_sweeper;
} cache;

struct Sweeper {
  ~Sweeper() {
    for (auto& bin : cache.bins) {
      while (FreeBlock* block = bin.first) {
        bin.first = block->next;
        ::operator delete(block);
      }
      bin.count = kKept;  // later blocks go straight back
    }
  }
};

[[gnu::noinline]] void start_sweeper() {
  thread_local Sweeper sweeper;
  cache.has_sweeper = true;
}

}  // namespace

void* allocate_block(size_t size) {
  if (size > kLargestKept) return ::operator new(size);
  const SizeClass size_class = class_of(size);
  auto& bin = cache.bins[size_class.bin];
  FreeBlock* block = bin.first;
  if (!block) return ::operator new(size_class.bytes);
  bin.first = block->next;
  --bin.count;
  return block;
}

void free_block(void* block, size_t size) {
  if (size > kLargestKept) return ::operator delete(block);
  auto& bin = cache.bins[class_of(size).bin];
  if (bin.count >= kKept) return ::operator delete(block);
  bin.first = new (block) FreeBlock{bin.first};
  ++bin.count;
  if (!cache.has_sweeper) start_sweeper();
}

}  // namespace commlib
