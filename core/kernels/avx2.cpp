#include <immintrin.h>

#include "kernels/vector.h"

namespace commlib {
namespace {

struct Float16 : Widened<32> {
  static Value load(const std::byte* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
  static void store(std::byte* to, Value value) {
    store_as(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
};

void stream(std::byte* to, const std::byte* from, size_t bytes) {
  for (size_t at = 0; at < bytes; at += sizeof(__m256i)) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at), load_as<__m256i>(from + at));
  }
  _mm_sfence();
}

}  // namespace

extern constexpr KernelSet kAvx2 = make_kernels<32, Float16>("avx2", stream);

}  // namespace commlib
