#include <immintrin.h>

#include "kernels/vector.h"

namespace commlib {
namespace {

struct Float16 : Widened<64> {
  static Value load(const std::byte* from) {
    return _mm512_maskz_cvtph_ps(0xffff, load_as<__m256i>(from));
  }
  static void store(std::byte* to, Value value) {
    store_as(to, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
  }
};

void stream(std::byte* to, const std::byte* from, size_t bytes) {
  for (size_t at = 0; at < bytes; at += sizeof(__m512i)) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at), load_as<__m512i>(from + at));
  }
  _mm_sfence();
}

}  // namespace

extern constexpr KernelSet kAvx512 = make_kernels<64, Float16>("avx512", stream);

}  // namespace commlib
