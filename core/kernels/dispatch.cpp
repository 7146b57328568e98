#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#endif

#include "base/error.h"
#include "base/text.h"
#include "kernels/kernels.h"

namespace commlib {

extern const KernelSet kAvx512, kAvx2, kNeon, kPortable;

namespace {

const std::vector<const KernelSet*>& runnable() {
  static const auto sets = [] {
    std::vector<const KernelSet*> found;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back(&kAvx512);
    }
    unsigned unused = 0, features = 0;  // the builtin of older compilers does not know F16C
    __get_cpuid(1, &unused, &unused, &features, &unused);
    if (__builtin_cpu_supports("avx2") && features & bit_F16C) found.push_back(&kAvx2);
#elif defined(__aarch64__)
    found.push_back(&kNeon);
#endif
    found.push_back(&kPortable);
    return found;
  }();
  return sets;
}

// The bits of the floating-point control register that choose rounding and flush subnormals.
#if defined(__x86_64__)
constexpr uint64_t kModeBits = 0xe040;
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kModeBits = 0x3c80000;
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr uint64_t kModeBits = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
#endif

// Returns false where the string instruction would be slow: on a processor without its fast form,
// or, on AMD's, if the target lies just after the source within a page.
bool copy_as_string([[maybe_unused]] std::byte* to, [[maybe_unused]] const std::byte* from,
                    [[maybe_unused]] size_t bytes) {
#if defined(__x86_64__)
  static const bool is_fast = [] {
    unsigned unused = 0, features = 0;
    return __get_cpuid_count(7, 0, &unused, &features, &unused, &unused) && features & 1 << 9;
  }();
  const size_t lead = (reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from)) % 4096;
  if (!is_fast || (lead && lead < 64)) return false;
  asm volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes) : : "memory");
  return true;
#else
  return false;
#endif
}

}  // namespace

void KernelSet::run(int dtype, int op, const Reduction& reduction) const {
  // Frameworks flush subnormals on some threads. Ranks must get the same bits regardless.
  const uint64_t mode = float_mode();
  if (mode & kModeBits) set_float_mode(mode & ~kModeBits);
  kernels[dtype][op](reduction);
  if (mode & kModeBits) set_float_mode(mode);
}

void KernelSet::copy(std::byte* to, const std::byte* from, size_t bytes, Copy how) const {
  // A store that spans two cache lines takes twice as long.
  const size_t head = std::min<size_t>(-reinterpret_cast<uintptr_t>(to) % 64, bytes);
  const size_t lines = (bytes - head) / 64 * 64;
  std::memcpy(to, from, head);
  to += head;
  from += head;
  if (how == Copy::kTake) {
    take(to, const_cast<std::byte*>(from), lines);
  } else if (how == Copy::kStream && stream) {
    stream(to, from, lines);
  } else if (how == Copy::kPlain || !copy_as_string(to, from, lines)) {
    copy(to, from, lines);
  }
  std::memcpy(to + lines, from + lines, bytes - head - lines);
}

const KernelSet& find_kernels(const char* name) {
  std::string choices = "auto";
  for (const KernelSet* set : runnable()) {
    if (name == std::string_view("auto") || name == std::string_view(set->name)) return *set;
    choices += cat(", ", set->name);
  }
  throw Error{COMMLIB_BAD_VALUE,
              cat("this processor cannot run the kernel '", name, "'; choose from ", choices)};
}

const char* const* runnable_kernels() {
  static const auto names = [] {
    std::vector<const char*> list;
    for (const KernelSet* set : runnable()) list.push_back(set->name);
    list.push_back(nullptr);
    return list;
  }();
  return names.data();
}

}  // namespace commlib
