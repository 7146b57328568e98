#include "collectives/topology.h"

#include <algorithm>
#include <map>

namespace commlib {

Topology::Topology(const std::vector<int>& host_of, int rank) : rank_(rank) {
  std::map<int, int> numbers;
  for (int r = 0; r < std::ssize(host_of); ++r) {
    const auto [entry, is_new] = numbers.try_emplace(host_of[r], hosts());
    std::vector<int>& ranks = is_new ? ranks_.emplace_back() : ranks_[entry->second];
    ranks.push_back(r);
    host_of_.push_back(entry->second);
    rails_ = std::max(rails_, static_cast<int>(ranks.size()));
  }
  for (int rail = 0; rail < rails_; ++rail) {
    if (carrier(host(), rail) == rank) carried_.push_back(rail);
  }
}

Topology Topology::of(const JobInfo& job, const Group& group) {
  std::vector<int> host_of;
  for (const int member : group.members) {
    host_of.push_back(group.on_one_host() ? member : job.members[member].host);
  }
  return {host_of, group.rank};
}

}  // namespace commlib
