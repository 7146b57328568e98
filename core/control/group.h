#pragma once

#include <cstdint>
#include <vector>

#include "base/hash.h"
#include "base/naming.h"
#include "control/job_info.h"

namespace commlib {

// The id of the group that `group` shrinks to. There is at most one.
constexpr uint64_t successor_of(uint64_t group) { return mix(mix(group, 0), 0) | 1; }

// The communicator that another is made from, and how.
struct Origin {
  enum Kind { kCreate, kSplit, kSubgroup, kShrink };

  Kind kind = kCreate;
  uint64_t parent = 0;
};

// The members of one communicator, in rank order.
struct Group {
  Group(const JobInfo& job, uint64_t id, std::vector<int> members_by_rank, Origin origin = {},
        Naming naming = {})
      : id(id),
        origin(origin),
        naming(std::move(naming)),
        members(std::move(members_by_rank)),
        size(static_cast<int>(members.size())) {
    for (int r = 0; r < size; ++r) {
      const bool local = job.members[members[r]].host == job.members[job.me].host;
      local_ranks.push_back(local ? local_size++ : -1);
      if (members[r] == job.me) rank = r;
    }
    shares_memory = job.shared_memory;
    has_network = job.network != nullptr;
  }

  int local_rank() const { return local_ranks[rank]; }
  bool on_one_host() const { return local_size == size; }
  // Whether data to `peer` goes through memory rather than a socket.
  bool is_near(int peer) const { return shares_memory && local_ranks[peer] >= 0; }
  bool all_near() const { return shares_memory && on_one_host(); }
  // The rank slots in the segment that this rank maps.
  int slot_count() const { return shares_memory ? local_size : 1; }
  int slot_of(int peer) const { return shares_memory ? local_ranks[peer] : 0; }
  // Where the shared memory that a collective makes is delivered.
  uint64_t memory_channel(uint64_t collective) const { return mix(id, collective); }

  uint64_t id;  // never zero, and never used again: a new membership gets a new id
  Origin origin;
  Naming naming;
  std::vector<int> members;
  std::vector<int> local_ranks;  // by rank; -1 on another host
  int size;
  int rank = 0;
  int local_size = 0;
  bool shares_memory = false;
  bool has_network = false;
};

}  // namespace commlib
