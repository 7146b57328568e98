#include "collectives/overflow.h"

#include <cmath>
#include <cstring>

#include "collectives/thresholds.h"

namespace commlib {
namespace {

// The bits of the largest float16 that is at most `value`, or zero if that is subnormal.
uint16_t float16_at_most(double value) {
  int exponent = 0;
  const double fraction = std::frexp(value, &exponent);
  if (value < 0x1p-14) return 0;
  return static_cast<uint16_t>((exponent + 14) << 10 | (static_cast<int>(fraction * 2048) & 1023));
}

// Without its sign, a float16 is ordered as its bits are. NaN and infinity are above all others.
bool any_above(const std::byte* data, size_t bytes, uint16_t limit) {
  int16_t largest = 0;
  for (size_t at = 0; at < bytes; at += sizeof largest) {
    int16_t bits;
    std::memcpy(&bits, data + at, sizeof bits);
    largest = std::max<int16_t>(largest, bits & 0x7fff);
  }
  return largest > limit;
}

}  // namespace

bool may_overflow_between_hosts(const Call& call, Context& context) {
  if (call.op != COMMLIB_MEAN || call.in.shape().dtype != COMMLIB_FLOAT16) return false;
  if (context.group.on_one_host()) return false;
  // A sum is rounded at most twice for each host, and may grow by half a unit each time.
  const double growth = std::pow(1 + 0x1p-11, 2 * context.topology.hosts());
  const uint16_t limit = float16_at_most(65504 / growth / context.size);
  std::byte* packed = call.in.dense() ? nullptr : context.scratch.reserve(thresholds::kChunk);
  for (size_t at = 0; at < call.in.bytes(); at += thresholds::kChunk) {
    const Part piece = Part{0, call.in.bytes()}.piece(at, thresholds::kChunk);
    if (any_above(call.in.source(piece.offset, piece.size, packed), piece.size, limit)) return true;
  }
  return false;
}

}  // namespace commlib
