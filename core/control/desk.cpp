#include "control/desk.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/text.h"

namespace commlib {
namespace {

// These three are status/protocol.py's too.
constexpr std::string_view kQuestionMagic = "commlib?";
constexpr std::string_view kDeathMagic = "commlib!";
constexpr uint32_t kDeskVersion = 1;

constexpr size_t kMaxVisitors = 16;
constexpr Seconds kTimeToAsk = 10;

// An abstract socket has no permissions, so anyone on the host can connect to it.
bool is_own_user(const Fd& socket) {
  ucred peer = {};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

}  // namespace

void Desk::open() {
  Address address =
      Address::local(cat("status-", geteuid(), "-", job_name(roster_.job), "-", roster_.me));
  listener_ = listen_at(address);
}

void Desk::watch(std::vector<pollfd>& fds) const {
  fds.push_back({now() < closed_until_ ? -1 : listener_.get(), POLLIN, 0});
  for (const Visitor& visitor : visitors_) {
    const int events = visitor.outgoing.empty() ? POLLIN : POLLIN | POLLOUT;
    fds.push_back({visitor.socket.get(), static_cast<short>(events), 0});
  }
}

void Desk::handle(const pollfd* fds, size_t count) {
  auto visitor = visitors_.begin();
  for (size_t i = 1; i < count; ++i) {
    visitor = serve(*visitor, fds[i].revents) ? std::next(visitor) : visitors_.erase(visitor);
  }
  if (fds[0].revents) admit();
}

void Desk::admit() {
  Fd socket = accept_from(listener_);
  if (!socket && errno != EAGAIN) closed_until_ = now() + 1;
  if (!socket || !is_own_user(socket)) return;
  if (visitors_.size() == kMaxVisitors) visitors_.pop_front();
  visitors_.push_back({std::move(socket), now() + kTimeToAsk});
}

// Returns whether the visitor stays.
bool Desk::serve(Visitor& visitor, short events) {
  Question& question = visitor.question;
  const bool is_late = !visitor.inquiry && now() >= visitor.deadline;
  if (events & ~POLLOUT || is_late) {
    if (visitor.inquiry) return false;  // it has left, or says more than it should
    const ssize_t got =
        receive_some(visitor.socket, reinterpret_cast<char*>(&question) + visitor.received,
                     sizeof question - visitor.received);
    if (got == kStreamEnded) return false;
    if ((visitor.received += got) == sizeof question && !answer(visitor)) return false;
  }
  if (visitor.outgoing.empty()) return visitor.inquiry || !is_late;
  const iovec all = {visitor.outgoing.data(), visitor.outgoing.size()};
  const ssize_t sent = send_some(visitor.socket, {&all, 1});
  if (sent > 0) visitor.outgoing.erase(0, sent);
  return sent != kStreamEnded;
}

// Returns whether it made sense. A visitor of another version learns ours from the first line.
bool Desk::answer(Visitor& visitor) {
  const Question& question = visitor.question;
  const std::string_view magic(question.magic, sizeof question.magic);
  const bool is_death = magic == kDeathMagic && question.subject < roster_.members.size() &&
                        static_cast<int>(question.subject) != roster_.me;
  if (!is_death && magic != kQuestionMagic) return false;
  const bool is_understood = question.version == kDeskVersion;
  if (is_understood && is_death) gossip_.learn({Fact::kLost, static_cast<int>(question.subject)});
  visitor.outgoing = overview();
  visitor.inquiry = ++inquiries_;
  if (is_understood && !is_death) gossip_.inquire(visitor.inquiry, question.subject);
  return true;
}

void Desk::deliver(uint64_t inquiry, int member, std::string_view report) {
  const auto visitor = std::ranges::find(visitors_, inquiry, &Visitor::inquiry);
  if (!inquiry || visitor == visitors_.end()) return;
  visitor->outgoing += cat(R"({"member":)", member, R"(,"communicators":)", report, "}\n");
}

std::string Desk::overview() const {
  std::string members;
  for (int m = 0; m < std::ssize(roster_.members); ++m) {
    const char* fate = gossip_.find(Fact::kLost, m)   ? R"("lost")"
                       : gossip_.find(Fact::kGone, m) ? R"("left")"
                                                      : "null";
    members += cat(m ? "," : "", R"({"host":")", roster_.members[m].host_name, R"(","pid":)",
                   roster_.members[m].pid, R"(,"fate":)", fate, "}");
  }
  return cat(R"({"version":)", kDeskVersion, R"(,"member":)", roster_.me, R"(,"members":[)",
             members, "]}\n");
}

}  // namespace commlib
