#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "base/error.h"
#include "base/naming.h"
#include "base/scratch.h"
#include "base/task.h"
#include "base/view.h"
#include "base/waiter.h"
#include "device/work.h"
#include "transport/transport.h"

namespace commlib {

// Flight records store these values.
enum class Kind : uint8_t {
  kAllreduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllgather,
  kGather,
  kScatter,
  kAlltoall,
  kBarrier,
  kSplit,
  kEmpty,  // only in stored flight records
  kSetStreams,
  kConnect,   // a new communicator's first collective
  kRejected,  // replaces a collective whose arguments the caller rejected
  kSend,
  kRecv,
  kProbe,
  kScan,
  kExclusiveScan,
  kLast = kExclusiveScan,
};

constexpr bool is_collective(Kind kind) { return kind < Kind::kSend || kind > Kind::kProbe; }
constexpr bool is_scan(Kind kind) { return kind == Kind::kScan || kind == Kind::kExclusiveScan; }
// The collectives on the caller's tensors that any back end can run.
constexpr bool has_plan(Kind kind) { return kind < Kind::kBarrier; }
constexpr bool divides_rows(Kind kind) {
  return kind == Kind::kScatter || kind == Kind::kReduceScatter;
}

constexpr bool has_uneven_rows(Kind kind) {
  return kind == Kind::kAllgather || kind == Kind::kGather || kind == Kind::kAlltoall;
}

// The fields of commlib_options that a call needs after it has been submitted.
struct Options : Allocator {
  Options() = default;
  explicit Options(const commlib_options& given)
      : Allocator{given.allocate, given.allocate_context, given.label},
        is_expected(given.is_expected),
        is_private(given.is_private),
        stream(given.stream),
        agree_only(given.agree_only),
        source(given.source),
        received_tag(given.received_tag),
        timeout(given.timeout) {}

  bool is_expected = false;
  bool is_private = false;
  void* stream = nullptr;
  int64_t* agree_only = nullptr;
  int32_t* source = nullptr;
  int32_t* received_tag = nullptr;
  double timeout = 0;
};

// Rows for each rank.
using Splits = SmallArray<int64_t, 1>;

// One collective, send, receive or probe: its arguments, and how far it has come.
struct Call : Waiter {
  explicit Call(Kind kind) : kind(kind) {}

  // Takes and checks the tensors, given the other arguments. Throws what is wrong with any.
  void bind(const commlib_tensor* input, const commlib_tensor* output, int rank, int size);
  // The result's shape, unless it depends on the other ranks.
  std::optional<Shape> known_result(int rank, int size) const;
  // Gets `out`, which the caller did not give.
  void allocate_out(const Shape& shape);
  // Whether writing the output could change what is yet to be read.
  bool output_spoils_input() const;
  // If so, moves the input aside.
  void separate_input();
  void move_input_aside();
  // Whether the input already lies where it belongs in the output, at `offset`.
  bool gathers_in_place(size_t offset) const {
    return (kind == Kind::kAllgather || kind == Kind::kGather) && out && in.dense() &&
           in.dense() == out.contiguous(offset, in.bytes());
  }

  // What it adds to the tags of its messages.
  uint64_t route() const { return avoids_fabric ? kPrivateTag : 0; }
  bool is_collective() const { return commlib::is_collective(kind); }
  // It waits for a message.
  bool is_receiving() const { return kind == Kind::kRecv || kind == Kind::kProbe; }
  // Any thread may read a message's peer, which a receive from any source learns as it runs.
  int peer() const { return std::atomic_ref(const_cast<int&>(root)).load(); }
  void set_peer(int rank) { std::atomic_ref(root).store(rank); }
  bool awaits_any_source() const { return is_receiving() && peer() == COMMLIB_ANY; }
  bool is_reduction() const { return kind <= Kind::kReduceScatter; }
  bool has_op() const { return is_reduction() || is_scan(kind); }
  // Of `rows`, those that `rank` gets in a scatter or reduce_scatter with this rank's `splits`.
  int64_t share_of(int64_t rows, int ranks, int rank) const;
  // Whether the host may read `in` now.
  bool is_on_host() const { return !in.shape().device || staged; }
  bool has_root() const;
  bool has_result(int rank) const;
  // Only the root has an input that counts.
  bool is_from_root() const { return kind == Kind::kBroadcast || kind == Kind::kScatter; }
  // Whether the input of `rank` is for other ranks too.
  bool is_read_by_peers(int rank) const {
    return is_from_root() ? rank == root : kind != Kind::kGather || rank != root;
  }
  const char* name() const;
  // `root`, as errors show it.
  int shown_root() const { return kind == Kind::kSetStreams ? root : naming->of(root); }
  // "allreduce(sum) float32[1024, 8]"
  std::string describe() const;
  // "collective #12 (allreduce(sum) float32[1024, 8])", and the group's name if it has one
  std::string title() const;

  Kind kind;
  int op = COMMLIB_SUM;
  int root = 0;  // or the peer of a send or receive
  int tag = 0;
  int awaited = -1;  // the rank that it is waiting for, if it knows
  View in, out;
  Splits splits, out_splits;
  int64_t* received = nullptr;
  Options options;

  uint64_t number = 0;  // of a collective, as submitted; 1 is start-up, which users do not count
  Error error;          // set from the start for a bad argument; such an error breaks nothing
  const Naming* naming = &kUnnamed;  // its communicator's, once it is submitted
  Fiber fiber;
  Scratch scratch;

  // A send or receive goes through these stages with no coroutine. See PointToPoint.
  enum class Stage : uint8_t { kNew, kQueued, kPosted };
  Transfer transfer;
  [[no_unique_address]] Transfer::Buffer envelope;
  Stage stage = Stage::kNew;
  bool avoids_fabric = false;  // it is private, and would otherwise use a plugin's network
  bool gives_up = false;       // a receive or probe that ends unless it is matched already
  bool is_timed_probe = false;
  bool may_idle = false;  // one that has no timeout until it is matched

  std::unique_ptr<DeviceWork> device;  // if its tensors are on one
  bool staged = false;                 // they are ready, and go through the host's back ends
  bool polls_device = false;           // it is the device that it waits for
  bool awaits_order = false;           // or rather an earlier call on it
  bool promised = false;               // another rank's device may be waiting for this message
  bool launched = false;               // all of it is queued there
};

Error wrong_out(const Shape& out, const Shape& needed);

// The rows that `rank` gets when they are split as numpy.array_split does.
constexpr int64_t even_share(int64_t rows, int ranks, int rank) {
  return rows / ranks + (rank < rows % ranks);
}

}  // namespace commlib
