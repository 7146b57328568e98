#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "base/text.h"

namespace commlib {

// What errors and warnings call a communicator and its ranks. See commlib_subgroup.
struct Naming {
  std::string group;              // empty if it has no name
  std::vector<int> global_ranks;  // by rank; empty if the ranks keep their own numbers

  int of(int rank) const {
    return static_cast<size_t>(rank) < global_ranks.size() ? global_ranks[rank] : rank;
  }
  // In ascending order.
  std::vector<int> of(std::vector<int> ranks) const {
    for (int& rank : ranks) rank = of(rank);
    std::ranges::sort(ranks);
    return ranks;
  }
  // "ranks 0-2, 5"
  std::string format(const std::vector<int>& ranks) const { return format_ranks(of(ranks)); }
  // To follow the title of a call.
  std::string suffix() const { return group.empty() ? "" : " of group " + group; }

  // For the communicator that a split or a shrink makes of `ranks`.
  Naming restricted_to(std::vector<int> ranks) const {
    if (global_ranks.empty()) return {};
    for (int& rank : ranks) rank = of(rank);
    return {group, std::move(ranks)};
  }
};

inline const Naming kUnnamed;

}  // namespace commlib
