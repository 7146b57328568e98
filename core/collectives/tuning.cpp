#include "collectives/tuning.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/text.h"

namespace commlib {
namespace {

// The ranks compare this text at start-up.
constexpr size_t kLongest = 256;

// Stored files use these names and ranges, so a later version may only add to them.
constexpr struct Tunable {
  std::string_view name;
  size_t Tuning::* field;
  size_t least, most;
} kTunables[] = {
    {"shm_ride", &Tuning::shm_inline, 64, 32 << 10},
    {"shm_step", &Tuning::shm_step, 16 << 10, thresholds::kShmLongStep},
    {"shm_piece", &Tuning::shm_piece, 16 << 10, thresholds::kShmLongStep},
    {"shm_direct", &Tuning::shm_direct, 4 << 10, thresholds::kNever},
    {"ride_total", &Tuning::inline_total, 1 << 10, 128 << 10},
    {"ring_piece", &Tuning::ring_piece, 16 << 10, 2 << 20},
    {"ring_cell", &Tuning::ring_cell, 64, 8 << 20},
    {"chain_broadcast", &Tuning::chain_broadcast, 64, 1 << 30},
};

}  // namespace

Tuning Tuning::parse(std::string_view text) {
  if (text.size() > kLongest) throw Error{COMMLIB_BAD_VALUE, "the list of thresholds is too long"};
  Tuning tuning;
  while (!text.empty()) {
    const std::string_view entry = text.substr(0, text.find(','));
    text.remove_prefix(std::min(entry.size() + 1, text.size()));
    const std::string_view name = entry.substr(0, entry.find('='));
    const std::string_view value = entry.substr(std::min(name.size() + 1, entry.size()));
    const auto* known = std::ranges::find(kTunables, name, &Tunable::name);
    if (known == std::end(kTunables)) {
      throw Error{COMMLIB_BAD_VALUE, cat("there is no threshold '", name, "'")};
    }
    size_t bytes = 0;
    const char* const end = value.data() + value.size();
    if (std::from_chars(value.data(), end, bytes).ptr != end || bytes < known->least ||
        bytes > known->most || bytes % 64) {
      throw Error{COMMLIB_BAD_VALUE, cat("the threshold ", name, " must be a multiple of 64 from ",
                                         known->least, " to ", known->most, ", not '", value, "'")};
    }
    tuning.*known->field = bytes;
  }
  return tuning;
}

}  // namespace commlib
