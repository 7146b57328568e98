// What a collective in a compiled function does on one negotiator. Python works it out once.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lease.h"

namespace commlib::xla {

enum class Kind { kAllreduce, kReduceScatter, kAllgather, kBroadcast, kAlltoall };

// One call of the core. Several leaves are fused, which only an allreduce can do.
struct Batch {
  int32_t dtype;
  std::vector<size_t> leaves;
};

struct Plan {
  std::shared_ptr<Lease> lease;
  // The encoded signature around its key. The key of an unnamed operation still lacks its number.
  std::string before_key, key, after_key;
  bool is_unnamed;
  bool has_fabric;  // which carries only a digest of the signature
  Kind kind;
  int32_t argument;  // the reduction, or the root
  std::vector<Batch> batches;
  int32_t device;  // CUDA's number for it, or -1 for the CPU
  // If set, the steps until the replicas are compared. The last operand is then {false, true},
  // and the last result gets one of the two: whether to compare now.
  int64_t* steps_left;
};

}  // namespace commlib::xla
