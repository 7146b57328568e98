#pragma once

#include "collectives/context.h"
#include "collectives/exchange.h"

namespace commlib {

// The first step of every collective: the ranks check that they make the same call, and learn
// each other's sizes. Small tensors are sent inline with it, and then it is the only step.
class Agreement {
 public:
  Agreement(Context& context, Exchange& exchange) : context_(context), exchange_(exchange) {}

  // Whether a call that is too large to send inline leaves the payload free, for a back end's first
  // piece.
  bool can_prestage(const Call& call) const;
  // Writes this rank's payload, and returns the signature to run the exchange with.
  Signature propose(Call& call, unsigned offers);
  // After the exchange, and alike on all ranks: whether the root of a scatter has an opaque dtype
  // that the others have yet to learn. They must then share_dtype(), and start again.
  bool lacks_dtype(const Call& call) const;
  Task share_dtype(Call& call);
  // After the exchange. If it is false on one rank it is on all, and they must explain().
  bool matches(Call& call);
  // Once the calls match: whether the tensors are on devices.
  bool is_on_device() const { return shape_.device; }
  // Sets the call's error, to a table of who passed what unless it has its own.
  Task explain(Call& call);
  // Gets `out`, and makes the plan. Returns true if the result is complete already.
  bool finish_or_plan(Call& call);

 private:
  bool have_one_hash(const Call& call) const;
  int64_t rows_for(const Call& call, int rank) const;
  int64_t rows_between(int from, int to, Kind kind = Kind::kAlltoall) const;
  std::string first_wrong_split(const Call& call) const;
  Shape result_shape(const Call& call, int rank) const;
  std::span<const std::byte> inline_data(const Call& call, int rank) const;
  bool contributes(const Call& call, int rank) const;
  bool is_all_inline(const Call& call) const;
  void make_plan(Call& call);
  void finish(Call& call);

  Context& context_;
  Exchange& exchange_;
  Shape shape_;              // of x: this rank's, or in a scatter the root's
  std::string split_error_;  // from matches() to explain(): how this rank's out_splits are wrong
  int shared_dtype_ = 0;
  uint64_t shared_for_ = 0;  // the number of that dtype's scatter
};

}  // namespace commlib
