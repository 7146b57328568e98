// What a member sends over a control connection.
#include "base/bytes.h"
#include "control/gossip.h"
#include "fuzz.h"

using namespace commlib;

namespace {

constexpr int kMembers = 6;

// A valid frame from member 1, which excludes none of members 0, 1 and 2.
std::string valid_frame(Rng& rng) {
  const int member = 3 + static_cast<int>(rng.below(3));
  const uint64_t group = 1 + rng.below(3), value = rng.number();
  const std::string report = rng.bytes(rng.below(100));
  const MembershipEvent events[] = {
      {MembershipEvent::kHeartbeat, 1, 0, rng.below(2)},
      {MembershipEvent::kLost, member, 0, 0, rng.below(3)},
      {MembershipEvent::kLeft, member},
      {MembershipEvent::kDisconnected, member, 0, rng.below(2), rng.below(kMembers)},
      {MembershipEvent::kClosed, member, group, value},
      {MembershipEvent::kBroke, member, group, value, 1 + rng.below(9)},
      {MembershipEvent::kBlamed, member, group, value, 1 + rng.below(9)},
      {MembershipEvent::kProbe, 0, group - 1, value},
      {MembershipEvent::kProbeReply, member, group - 1, value},
      {MembershipEvent::kVote, member, group, 1 + rng.below(9)},
      {MembershipEvent::kDropped, member, group, 0, rng.below(9)},
      {MembershipEvent::kProposed, 0, group, 0, rng.below(9)},
      {MembershipEvent::kDecided, 0, group, 0, rng.below(9)},
      {MembershipEvent::kStatusQuery, member, 0, value, rng.number()},
      {MembershipEvent::kStatusReport, member, rng.below(kMembers), value, report.size()}};
  const MembershipEvent& event = events[rng.below(std::size(events))];
  return std::string(bytes_of(event)) +
         (event.kind == MembershipEvent::kStatusReport ? report : "");
}

}  // namespace

const char* fuzz_control(Rng& rng) {
  const auto is_member = [](uint64_t number) { return number < kMembers; };
  const auto on_event = [&](const MembershipEvent& event) {
    CHECK(is_member(event.member) && event.kind > MembershipEvent::kHeartbeat &&
          event.kind <= MembershipEvent::kDecided);
    CHECK(event.kind != MembershipEvent::kDisconnected || is_member(event.status));
    CHECK(event.kind != MembershipEvent::kBroke || (event.status >= 1 && event.status <= 9));
  };
  const auto on_report = [&](uint64_t, int member, std::string_view report) {
    CHECK(is_member(member) && std::string(report).size() <= kMaxReport);
  };
  LivenessClock clock(60);
  Gossip gossip(0, kMembers, clock, {on_event, [](size_t) { return "[]"; }, on_report});
  auto [first, speaker] = clear_connection();
  auto [second, bystander] = clear_connection();
  gossip.add_connection(1, std::move(first));
  gossip.add_connection(2, std::move(second));

  std::string said;
  for (uint64_t count = 1 + rng.below(30); count; --count) said += valid_frame(rng);
  const bool too_long = rng.one_in(10), damaged = !too_long && !rng.one_in(5);
  // Only its header comes, which must be enough.
  if (too_long)
    said += bytes_of(MembershipEvent{MembershipEvent::kStatusReport, 1, 0, 1, kMaxReport + 1});
  for (uint64_t count = damaged ? 1 + rng.below(3) : 0; count; --count) rng.damage(said);

  FrameReader passed_on(kMembers);
  for (size_t at = 0, piece; at < said.size(); at += piece) {
    piece = 1 + rng.below(200);
    put(speaker, std::string_view(said).substr(at, piece));
    std::vector<pollfd> fds;
    gossip.add_poll_fds(fds);
    poll(fds.data(), fds.size(), 0);
    gossip.handle(fds.data(), fds.size());
    take(speaker);
    // Or one member's invalid frame would end every connection of the job.
    for (passed_on.add(take(bystander)); passed_on.next();) {
    }
    CHECK(!passed_on.is_bad());
  }
  if (!damaged) CHECK(gossip.has_connection(1) == !too_long && gossip.has_connection(2));
  if (gossip.has_connection(1)) return "kept";
  CHECK(gossip.has_departed(1) || gossip.has_departed(0));
  return too_long ? "too-long" : "dropped";
}
