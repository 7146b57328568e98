#pragma once

#include <optional>
#include <vector>

#include "collectives/call.h"
#include "transport/arrivals.h"

namespace commlib {

// Decides which message each receive or probe gets.
//
// The transport itself matches a receive that names its source and tag. The others wait here, in a
// queue for each source and tag, as does any receive whose message one of those could take. An
// arrival concerns only the first calls of four queues, so each takes constant time.
class Matcher final : ArrivalObserver {
 public:
  // An envelope that a probe has taken from the transport, and keeps for its receive.
  struct Probed : ArrivalLinks<Probed> {
    Transfer::Buffer envelope = {};
    bool is_complete = false;
    bool is_private = false;
  };

  Matcher(int ranks, Transport& transport);

  // Returns true once the call has a source and a tag, and is the next to receive with them.
  // Otherwise it is parked or has yielded, or else it gave up and has the error COMMLIB_CANCELLED.
  bool match(Call& call) {
    const bool is_plain =
        call.kind == Kind::kRecv && call.root != COMMLIB_ANY && call.tag != COMMLIB_ANY;
    return (is_plain && waiting_.empty() && !probed_count_) || match_in_turn(call, is_plain);
  }

  // These are for a call that is matched. The message of a probe has an entry, and so may that of a
  // receive.
  Probed& probed(const Call& probe) { return *senders_[probe.root].probed.find(tag_of(probe)); }
  std::unique_ptr<Probed> take_probed(const Call& receive);
  // The probe has filled its entry.
  void complete(const Call& probe);

  // The transport's tag for the call's envelope.
  static uint64_t tag_of(const Call& call);

 private:
  struct Sender {
    Arrivals<Probed> probed;
    uint64_t last_served = 0;
  };
  struct Candidate : Arrival {
    int peer;
    const Probed* probed;
  };

  bool match_in_turn(Call& call, bool is_plain);
  std::optional<Candidate> first_from(int peer, uint64_t tag);
  std::optional<Candidate> choose(const Call& call);
  template <class Visit>
  void for_first_calls(int peer, uint64_t tag, Visit visit) const;
  void join(Call& call);
  void leave(Call& call);
  void listen(int source, bool starts);
  void on_arrival(int peer, uint64_t tag) override;

  Transport& transport_;
  std::vector<Sender> senders_;
  // A call's transfer is not posted yet, and so holds its place: `tag` is the key of its queue, and
  // `size` its place among all the calls.
  TaggedQueues<Transfer> waiting_;
  size_t joined_ = 0, probed_count_ = 0;
  uint64_t served_ = 0;
  int any_source_calls_ = 0;
};

// The error of a receive or a probe that has given up.
inline Error cancelled() { return {COMMLIB_CANCELLED}; }

}  // namespace commlib
