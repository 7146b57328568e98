// What members send each other over a control connection.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace commlib {

// One statement about a member. Of two with the same kind, member and group, the one with the
// higher `value` holds. So events can arrive twice or out of order, and their number stays bounded.
struct MembershipEvent {
  enum Kind : uint32_t {
    // About the process; `group` is zero.
    kHeartbeat,     // also opens a connection; never forwarded; `value` asks for padding
    kLost,          // `status` is a FailureKind
    kLeft,          // it announced its exit, or refuses connections
    kDisconnected,  // it is alive, but its link to the member `status` has failed; `value` is a
                    // LinkFault
    // About its part in one communicator; `value` is the number of a collective.
    kClosed,  // it closed, having finished this one; `status` is a CloseReason
    kBroke,   // it broke the communicator in this one; `status` says how
    kBlamed,  // it is the cause that a kBroke of this `status` names
    // With a `group` of zero, these two are a liveness probe, and `value` counts the probes.
    kProbe,       // who has entered this one? (`member` is zero)
    kProbeReply,  // it has
    // A MembershipConsensus, whose `group` is the communicator to be. `status` is a round, and part
    // of the key.
    kVote,      // it has promised itself to a round, or accepted its proposal, as `value` says
    kDropped,   // this round's proposal leaves it out
    kProposed,  // the proposal is complete (`member` is zero)
    kDecided,   // the proposal is chosen (likewise)
    // For `commlib status`, and not remembered. `value` counts the member's queries.
    kStatusQuery,   // it asks what all are doing, to a depth of `status` calls
    kStatusReport,  // its answer for the member `group`, in the `status` bytes that follow
  };
  enum FailureKind : uint64_t {
    kDied,         // its connection ended with no kLeft
    kSilent,       // for the heartbeat timeout
    kPartitioned,  // most of the job was silent too, so this member is likely the one cut off
  };
  enum LinkFault : uint64_t { kStalled, kCorrupted };
  enum CloseReason : uint64_t { kFinal, kShrinking, kAfterError };

  Kind kind;
  int32_t member;
  uint64_t group = 0;
  uint64_t value = 0;
  uint64_t status = 0;
};

inline MembershipEvent link_failure(int one, int other, MembershipEvent::LinkFault fault) {
  const auto [low, high] = std::minmax(one, other);
  return {MembershipEvent::kDisconnected, low, 0, fault, uint64_t(high)};
}

// Only a report has a payload after its event.
inline constexpr size_t kMaxReport = 256 << 10;

// Splits a connection's bytes into frames. Only members can send any, but an event's numbers are
// used as indices, so each is checked.
class FrameReader {
 public:
  struct Frame {
    MembershipEvent event;
    std::string_view report;  // valid until the next add()
  };

  explicit FrameReader(int members) : members_(members) {}

  void add(std::string_view bytes);
  // Nothing if the next frame is incomplete, or is bad.
  std::optional<Frame> next();
  // Known from a frame's first 32 bytes, and permanent.
  bool is_bad() const { return bad_; }

 private:
  bool is_valid(const MembershipEvent& event) const;

  int members_;
  std::string bytes_;
  size_t used_ = 0;
  bool bad_ = false;
};

}  // namespace commlib
