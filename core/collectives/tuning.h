#pragma once

#include <cstddef>
#include <string_view>

#include "collectives/thresholds.h"

namespace commlib {

// The thresholds that a job may set for itself. thresholds.h says what each one is.
struct Tuning {
  // Where a default depends on the group or the host, zero stands for it.
  size_t shm_inline = 0;
  size_t shm_step = 0;
  size_t shm_piece = 0;
  size_t shm_direct = 0;
  size_t inline_total = 0;
  size_t ring_piece = thresholds::kRingPiece;
  size_t ring_cell = thresholds::kRingCell;
  size_t chain_broadcast = thresholds::kChainBroadcast;

  static size_t either(size_t given, size_t usual) { return given ? given : usual; }
  // Reads "name=bytes,name=bytes".
  static Tuning parse(std::string_view text);
};

}  // namespace commlib
