// What the algorithms over a transport are built from.
#pragma once

#include "base/cma.h"
#include "collectives/call.h"
#include "collectives/plan.h"
#include "collectives/thresholds.h"
#include "kernels/kernels.h"
#include "transport/transport.h"

namespace commlib {

// The families of tags. Collectives run one at a time, so they need no more than one each.
enum Tag : uint64_t {
  kExchangeTag = uint64_t{1} << kTagFamilyShift,
  kCollectiveTag = uint64_t{2} << kTagFamilyShift,
  // kEnvelopeTag is the third, with the user's tag.
  kAnswerTag = uint64_t{4} << kTagFamilyShift,    // with the message's serial number
  kContentTag = uint64_t{5} << kTagFamilyShift,   // likewise
  kReportTag = uint64_t{6} << kTagFamilyShift,    // likewise
  kUnlistedTag = uint64_t{7} << kTagFamilyShift,  // an envelope that no wildcard matches
};

inline void post_send(Transport& transport, Transfer& transfer, int peer, uint64_t tag,
                      const void* data, size_t size, bool expected, bool exact = false) {
  transfer = {tag, static_cast<std::byte*>(const_cast<void*>(data)), size, peer, expected, exact};
  transport.send(transfer);
}

inline void post_receive(Transport& transport, Transfer& transfer, int peer, uint64_t tag,
                         void* data, size_t size, bool exact = false) {
  transfer = {tag, static_cast<std::byte*>(data), size, peer, false, exact};
  transport.receive(transfer);
}

// Returns whether the transfer is done. If not, the call is parked until it is.
inline bool is_done_or_park(Call& call, Transfer& transfer) {
  call.awaited = transfer.peer;
  if (transfer.done) return true;
  transfer.waiter = &call;
  call.park();
  return false;
}

// Await the result.
inline auto completion(Call& call, Transfer& transfer) {
  is_done_or_park(call, transfer);
  return call.fiber.until([&transfer] { return transfer.done; });
}

// A part of a tensor on its way to or from `peer`. An empty one takes no message.
struct Flow {
  const View* view = nullptr;
  Part part = {};
  int peer = 0;
};

// Sends one flow while receiving another, a chunk at a time. Both peers must be about to do their
// side. Only a tensor that is not dense touches `scratch`.
Task transfer(Transport& transport, Call& call, uint64_t tag, Flow outgoing, Flow incoming,
              Scratch& scratch);

// Fills a flow from the peer's CMA region, from `offset` on. `ok` says whether that worked.
Task read_cma(CmaAccess& cma, Call& call, CmaRegion region, size_t offset, Flow incoming,
              Scratch& scratch, bool& ok);

// The rows of a tensor that `rank` gets when they are split evenly.
inline Part even_part(const View& view, int ranks, int rank) {
  const int64_t rows = view.shape().rows();
  const size_t row_bytes = view.bytes() / rows;
  const int64_t before = rows / ranks * rank + std::min<int64_t>(rank, rows % ranks);
  return {before * row_bytes, even_share(rows, ranks, rank) * row_bytes};
}

// `usual`, unless a tensor of this size should bypass the cache.
inline Copy copy_for(size_t bytes, Copy usual) {
  return bytes >= thresholds::kStreamed ? Copy::kStream : usual;
}

// Fills a part of a tensor.
void write_part(const KernelSet& kernels, const View& to, Part part, const std::byte* from,
                Copy how);

// Copies between two tensors of this rank.
void copy_part(const View& from, Part part, const View& to, size_t offset, Scratch& scratch);

}  // namespace commlib
