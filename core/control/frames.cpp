#include "control/frames.h"

#include <cstring>
#include <utility>

#include "commlib/commlib.h"

namespace commlib {
namespace {

// Far above any round that a consensus reaches, and far from overflow.
constexpr uint64_t kMaxRound = uint64_t{1} << 40;

}  // namespace

void FrameReader::add(std::string_view bytes) {
  if (!bad_) bytes_.erase(0, std::exchange(used_, 0)).append(bytes);
}

std::optional<FrameReader::Frame> FrameReader::next() {
  const std::string_view rest = std::string_view(bytes_).substr(used_);
  MembershipEvent event;
  if (rest.size() < sizeof event) return {};
  std::memcpy(&event, rest.data(), sizeof event);
  if ((bad_ = !is_valid(event))) return {};
  const size_t length = event.kind == MembershipEvent::kStatusReport ? event.status : 0;
  if (rest.size() < sizeof event + length) return {};
  used_ += sizeof event + length;
  return Frame{event, rest.substr(sizeof event, length)};
}

bool FrameReader::is_valid(const MembershipEvent& event) const {
  const auto is_member = [&](uint64_t number) { return number < static_cast<uint64_t>(members_); };
  if (!is_member(event.member)) return false;
  switch (event.kind) {
    case MembershipEvent::kHeartbeat:
    case MembershipEvent::kLeft:
    case MembershipEvent::kStatusQuery:
      return !event.group;
    case MembershipEvent::kLost:
      return !event.group && event.status <= MembershipEvent::kPartitioned;
    case MembershipEvent::kDisconnected:
      return !event.group && is_member(event.status) && event.value <= MembershipEvent::kCorrupted;
    case MembershipEvent::kClosed:
      return event.group && event.status <= MembershipEvent::kAfterError;
    case MembershipEvent::kVote:
      return event.group && event.value && event.value <= 2 * kMaxRound && !event.status;
    case MembershipEvent::kDropped:
    case MembershipEvent::kProposed:
    case MembershipEvent::kDecided:
      return event.group && !event.value && event.status < kMaxRound;
    case MembershipEvent::kBroke:
    case MembershipEvent::kBlamed:
      return event.group && event.status != COMMLIB_OK && event.status <= COMMLIB_FAILED;
    case MembershipEvent::kProbe:
    case MembershipEvent::kProbeReply:
      return true;
    case MembershipEvent::kStatusReport:
      return is_member(event.group) && event.status <= kMaxReport;
  }
  return false;
}

}  // namespace commlib
