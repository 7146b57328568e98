// What one group of NCCL calls does once its stream reaches it.
#pragma once

#include <map>

#include "arithmetic.h"
#include "mesh.h"

enum Collective { kAllReduce, kReduce, kReduceScatter, kBroadcast, kAllGather, kMessage };

// What the ranks must agree on. It precedes the data.
struct Signature {
  int64_t kind, count, type, op, root;
};

struct NcclCall {
  Signature signature;
  const char* in;
  char* out;
  int peer = -1;     // of a message
  double scale = 1;  // of the inputs of a reduction

  bool is_message() const { return signature.kind == kMessage; }
  size_t bytes() const { return signature.count * size_of(ncclDataType_t(signature.type)); }
  bool flows(int from, int to) const {
    if (is_message()) return false;
    return signature.kind == kReduce      ? to == signature.root
           : signature.kind == kBroadcast ? from == signature.root
                                          : true;
  }
  bool sends(int rank, int to) const { return (in && to == peer) || flows(rank, to); }
  bool receives(int rank, int from) const { return (out && from == peer) || flows(from, rank); }
};

inline void run_together(Mesh& mesh, int rank, int size, const std::vector<NcclCall>& calls) {
  const auto signature_of = [](const NcclCall& call) {
    return std::string(reinterpret_cast<const char*>(&call.signature), sizeof(Signature));
  };
  const char* const same_calls = "the ranks must make the same calls, in one order";
  // Ranks that differ in a collective are caught before their sizes matter. Messages do not wait
  // for each other here, since the peer may have grouped them differently.
  if (!calls.front().is_message()) {
    std::string all;
    for (const NcclCall& call : calls) all += signature_of(call);
    std::vector<Mesh::Traffic> claims(size, {all, all});
    if (!mesh.swap(claims)) return;
    for (const Mesh::Traffic& claim : claims) require(claim.incoming == all, same_calls);
  }

  std::vector<Mesh::Traffic> data(size);
  for (const NcclCall& call : calls) {
    for (int r = 0; r < size; ++r) {
      const size_t offset = call.signature.kind == kReduceScatter ? r * call.bytes() : 0;
      if (call.sends(rank, r)) {
        (data[r].outgoing += signature_of(call)).append(call.in + offset, call.bytes());
      }
      if (call.receives(rank, r)) data[r].incoming.append(sizeof(Signature) + call.bytes(), '\0');
    }
  }
  if (!mesh.swap(data)) return;

  std::vector<size_t> read(size);
  for (const NcclCall& call : calls) {
    std::vector<const char*> inputs;
    for (int r = 0; r < size; ++r) {
      if (!call.receives(rank, r)) continue;
      require(!data[r].incoming.compare(read[r], sizeof(Signature), signature_of(call)),
              same_calls);
      inputs.push_back(data[r].incoming.data() + read[r] + sizeof(Signature));
      read[r] += sizeof(Signature) + call.bytes();
    }
    const Signature& what = call.signature;
    if (what.kind <= kReduceScatter && !inputs.empty()) {
      reduce(inputs, call.out, what.count, ncclDataType_t(what.type), ncclRedOp_t(what.op),
             call.scale);
    } else {
      for (size_t i = 0; i < inputs.size(); ++i) {
        std::memcpy(call.out + i * call.bytes(), inputs[i], call.bytes());
      }
    }
  }
}

// The second messages to and from each peer start only when all the first have ended, and so on.
// After an abort it ends early, on this rank or on a peer, and the outputs keep what they held.
inline void run_kernel(Mesh& mesh, int rank, int size, const std::vector<NcclCall>& calls) {
  std::map<std::pair<int, bool>, int> earlier;
  std::map<int, std::vector<NcclCall>> rounds;
  for (const NcclCall& call : calls) {
    rounds[call.is_message() ? earlier[{call.peer, !call.in}]++ : 0].push_back(call);
  }
  for (const auto& [number, round] : rounds) run_together(mesh, rank, size, round);
}
