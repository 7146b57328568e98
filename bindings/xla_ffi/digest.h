// BLAKE2b with no key and 16 bytes of output, as in RFC 7693. Python's hashlib gives the same.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string>

namespace commlib::xla {
namespace blake2b {

static_assert(std::endian::native == std::endian::little);

using State = std::array<uint64_t, 8>;

inline constexpr size_t kBlockSize = 128, kDigestSize = 16;
inline constexpr State kInitial = {0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b,
                                   0xa54ff53a5f1d36f1, 0x510e527fade682d1, 0x9b05688c2b3e6c1f,
                                   0x1f83d9abfb41bd6b, 0x5be0cd19137e2179};
// The order in which each round takes a block's words, one hexadecimal digit for each.
inline constexpr uint64_t kOrders[] = {0x0123456789abcdef, 0xea489fd61c02b753, 0xb8c052fdae367194,
                                       0x7931dcbe265a40f8, 0x905724afe1bc683d, 0x2c6a0b834d75fe19,
                                       0xc51fed4a0763928b, 0xdb7ec13950f4862a, 0x6fe9b308c2d714a5,
                                       0xa2847615fb9e3cd0};

// `total` counts the bytes so far, with this block's.
inline void compress(State& state, const uint64_t* block, uint64_t total, bool is_last) {
  uint64_t v[16];
  std::ranges::copy(kInitial, std::ranges::copy(state, v).out);
  v[12] ^= total;
  if (is_last) v[14] = ~v[14];
  for (int round = 0; round < 12; ++round) {
    uint64_t order = kOrders[round % 10];
    for (int step = 0; step < 8; ++step) {
      const int slant = step / 4;  // first the columns of a 4 by 4 matrix, then its diagonals
      const auto at = [&](int row) -> uint64_t& { return v[4 * row + (step + slant * row) % 4]; };
      const auto mix = [&](int first, int second) {
        order = std::rotl(order, 4);
        at(0) += at(1) + block[order & 15];
        at(3) = std::rotr(at(3) ^ at(0), first);
        at(2) += at(3);
        at(1) = std::rotr(at(1) ^ at(2), second);
      };
      mix(32, 24);
      mix(16, 63);
    }
  }
  for (int i = 0; i < 8; ++i) state[i] ^= v[i] ^ v[i + 8];
}

}  // namespace blake2b

inline std::string digest_of(const std::string& text) {
  using namespace blake2b;
  State state = kInitial;
  state[0] ^= 0x01010000 | kDigestSize;
  size_t done = 0;
  do {
    uint64_t block[kBlockSize / 8] = {};
    const size_t size = std::min(kBlockSize, text.size() - done);
    std::memcpy(block, text.data() + done, size);
    done += size;
    compress(state, block, done, done == text.size());
  } while (done < text.size());
  return {reinterpret_cast<const char*>(state.data()), kDigestSize};
}

}  // namespace commlib::xla
