#pragma once

#include <vector>

#include "control/group.h"

namespace commlib {

// A communicator's ranks, host by host. Hosts, and the ranks of each, are in rank order.
//
// Data crosses between hosts on *rails*, which run side by side. Each has one rank of every host,
// its *carrier* there. There are as many as the fullest host has ranks, so on a host with fewer
// a rank carries several.
class Topology {
 public:
  // Ranks with the same entry share a host.
  Topology(const std::vector<int>& host_of, int rank);
  // Within one host all paths cost the same, so each of its ranks then counts as a host.
  static Topology of(const JobInfo& job, const Group& group);

  int hosts() const { return static_cast<int>(ranks_.size()); }
  int rails() const { return rails_; }
  const std::vector<int>& ranks_on(int host) const { return ranks_[host]; }
  int host_of(int rank) const { return host_of_[rank]; }
  int carrier(int host, int rail) const { return ranks_[host][rail % ranks_[host].size()]; }

  // The rest is as this rank sees it.
  int rank() const { return rank_; }
  // The host `distance` further round the ring of them, by less than their number.
  int host(int distance = 0) const { return (host_of_[rank_] + hosts() + distance) % hosts(); }
  int neighbour(int distance, int rail) const { return carrier(host(distance), rail); }
  const std::vector<int>& locals() const { return ranks_[host_of_[rank_]]; }
  // The rails that it carries. The first is its place among the locals.
  const std::vector<int>& carried() const { return carried_; }

 private:
  std::vector<std::vector<int>> ranks_;
  std::vector<int> host_of_, carried_;
  int rank_, rails_ = 0;
};

}  // namespace commlib
