#include "collectives/scan.h"

#include <array>
#include <bit>
#include <cstring>
#include <limits>

namespace commlib {
namespace {

// The identity's bits, which are the low bytes of an element. The rest of a complex one is zero.
uint64_t identity_bits(int dtype, int op) {
  const bool is_min = op == COMMLIB_MIN;
  if (dtype == COMMLIB_BOOL) return op == COMMLIB_PROD || op == COMMLIB_BAND || is_min;
  if (op == COMMLIB_SUM || op == COMMLIB_BOR || op == COMMLIB_BXOR) return 0;
  const size_t size = kDtypes[dtype].size / (is_complex(dtype) ? 2 : 1);
  const uint64_t sign = uint64_t{1} << (8 * size - 1), all_bits = sign | (sign - 1);
  if (is_integral(dtype)) {
    if (op == COMMLIB_PROD) return 1;
    if (op == COMMLIB_BAND) return all_bits;
    const bool is_signed = dtype <= COMMLIB_INT64;
    return (is_min ? all_bits : 0) ^ (is_signed ? sign : 0);
  }
  const int exponent_bits = size == 8 ? 11 : dtype == COMMLIB_FLOAT16 ? 5 : 8;
  const uint64_t infinity = sign - (sign >> exponent_bits);
  const uint64_t one = infinity & infinity >> 1;
  return op == COMMLIB_PROD ? one : is_min ? infinity : sign | infinity;
}

}  // namespace

void fill_identity(const View& out, int op, Part part) {
  static_assert(std::endian::native == std::endian::little);
  const size_t item = out.shape().item();
  const uint64_t bits = identity_bits(out.shape().dtype, op);
  std::array<std::byte, 16 << 10> block;
  const size_t filled = std::min(block.size(), part.size);
  std::memset(block.data(), 0, filled);
  for (size_t at = 0; bits && at < filled; at += item) {
    std::memcpy(&block[at], &bits, std::min(item, sizeof bits));
  }
  for (size_t at = 0; at < part.size; at += block.size()) {
    const Part piece = part.piece(at, block.size());
    out.write(piece.offset, piece.size, block.data());
  }
}

Task scan_along_chain(Context& context, Transport& transport, Call& call) {
  using thresholds::kScanPiece;
  const int rank = context.rank;
  const bool is_exclusive = call.kind == Kind::kExclusiveScan;
  const bool is_last = rank == context.size - 1;
  const uint64_t tag = kCollectiveTag | call.route();
  std::byte* const before = context.scratch.reserve(2 * kScanPiece);
  std::byte* const packed = before + kScanPiece;
  Transfer message;
  for (size_t at = 0; at < call.in.bytes(); at += kScanPiece) {
    const Part piece = Part{0, call.in.bytes()}.piece(at, kScanPiece);
    if (rank) {
      post_receive(transport, message, rank - 1, tag, before, piece.size, true);
      co_await completion(call, message);
    }
    const std::byte* const sources[] = {before, call.in.source(at, piece.size, packed)};
    std::byte* const total = is_exclusive ? packed : call.out.target(at, piece.size, packed);
    context.reduce(call, {&total, 1}, std::span(sources).subspan(!rank), piece.size);
    if (!is_last) post_send(transport, message, rank + 1, tag, total, piece.size, true, true);
    if (is_exclusive && !rank) {
      fill_identity(call.out, call.op, piece);
    } else {
      call.out.write(at, piece.size, is_exclusive ? before : total);
    }
    if (!is_last) co_await completion(call, message);
  }
}

}  // namespace commlib
