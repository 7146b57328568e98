#include "engine/fault_monitor.h"

#include <algorithm>
#include <set>

#include "base/text.h"

namespace commlib {
namespace {

// A rank may finish a call and end before the others have read what it sent. They get this long.
constexpr Seconds kGrace = 0.2;
// The same where the end is only inferred, and a more precise event may still arrive.
constexpr Seconds kLongGrace = 0.6;
// The most of a gap between two polls that counts towards these. A sleeping wait polls every 50 ms.
constexpr Seconds kLongestGap = 0.07;

// The number of a communicator's first collective.
constexpr uint64_t kStartUp = 1;

// The error of a call that cannot finish because of what happened on other ranks.
Error call_error(commlib_status status, const std::string& reason, const Call& call,
                 std::vector<int> ranks, const char* advice = "shrink or close it.") {
  return {.status = status,
          .message = cat(reason, ", so ", call.title(),
                         " cannot finish\nThe communicator is broken: ", advice),
          .ranks = std::move(ranks),
          .reason_size = static_cast<uint32_t>(reason.size())};
}

}  // namespace

FaultMonitor::FaultMonitor(Node& node, const Group& group, const Notifier& notifier)
    : node_(node), group_(group), notifier_(notifier), record_(node.job(), group) {
  for (int r = 0; r < group.size; ++r) rank_of_[group.members[r]] = r;
  node_.subscribe(*this);
  // The others may have been waiting for long, and have asked already.
  for (const MembershipEvent& event : node_.snapshot({group_.id})) {
    uint64_t none = 0;
    if (event.kind == MembershipEvent::kProbe) probed_.compare_exchange_strong(none, event.value);
  }
}

FaultMonitor::~FaultMonitor() { node_.unsubscribe(*this); }

void FaultMonitor::on_event() {
  has_events_.store(true);
  notifier_.notify();
}

std::optional<uint64_t> FaultMonitor::on_progress_probe(uint64_t group, uint64_t number) {
  if (group != group_.id) return {};
  probed_.store(number);
  return entered_.load();
}

void FaultMonitor::publish(MembershipEvent::Kind kind, int rank, uint64_t value, uint64_t status) {
  node_.publish({kind, group_.members[rank], group_.id, value, status});
}

std::vector<int> FaultMonitor::absent(uint64_t number) const {
  std::vector<bool> present(group_.size);
  for (const MembershipEvent& event : node_.snapshot({group_.id})) {
    const auto rank = rank_of_.find(event.member);
    if (event.kind == MembershipEvent::kProbeReply && rank != rank_of_.end()) {
      present[rank->second] = event.value >= number;
    }
  }
  std::vector<int> ranks;
  for (int r = 0; r < group_.size; ++r) {
    if (!present[r] && r != group_.rank) ranks.push_back(r);
  }
  return ranks;
}

std::vector<int> FaultMonitor::peers_of(const Call& message) const {
  if (const int peer = message.peer(); peer != COMMLIB_ANY) return {peer};
  std::vector<int> ranks;
  for (int r = 0; r < group_.size; ++r) {
    if (r != group_.rank || group_.size == 1) ranks.push_back(r);
  }
  return ranks;
}

void FaultMonitor::refresh() {
  if (!has_events_.exchange(false)) return;
  std::vector<MembershipEvent> failed_links;
  // Departures first: a rank closes before it departs, so no close can be missed in between.
  for (const uint64_t subject : {uint64_t{0}, group_.id}) {
    for (const Gossip::Entry& entry : node_.about(subject)) {
      const auto rank = rank_of_.find(entry.event.member);
      if (rank == rank_of_.end()) continue;
      const MembershipEvent::Kind kind = entry.event.kind;
      if (kind == MembershipEvent::kLost) lost_[rank->second] = entry;
      if (kind == MembershipEvent::kLeft) left_[rank->second] = entry;
      if (kind == MembershipEvent::kClosed) closed_[rank->second] = entry;
      if (kind == MembershipEvent::kBroke) broke_[rank->second] = entry;
      if (kind == MembershipEvent::kBlamed) blamed_[rank->second] = entry;
      if (kind == MembershipEvent::kDisconnected) failed_links.push_back(entry.event);
    }
  }
  for (const auto& [rank, entry] : closed_) {
    auto failure = lost_.extract(rank);
    if (failure && failure.mapped().event.status != MembershipEvent::kDied)
      lost_after_closing_[rank] = failure.mapped();
    left_.erase(rank);
  }
  if (group_.size == 1) lost_.clear();  // a group of one needs no other member
  for (const MembershipEvent& link : failed_links) {
    const int member = static_cast<int>(link.status);
    const bool is_corrupted = link.value == MembershipEvent::kCorrupted;
    if (!rank_of_.contains(member) || (is_corrupted_ && !is_corrupted)) continue;
    if (is_corrupted && !std::exchange(is_corrupted_, true)) disconnected_.reset();
    const int one = rank_of_[link.member], other = rank_of_[member];
    if (other == group_.rank) {
      disconnected_ = {other, one};
    } else if (one == group_.rank || !disconnected_) {
      disconnected_ = {one, other};
    }
  }
  if (entered_.load() <= kStartUp) refresh_parent();
  failure_ = node_.failure();
  has_faults_ = failure_ || !lost_.empty() || !left_.empty() || !closed_.empty() ||
                !broke_.empty() || disconnected_;
}

// What becomes of the parent matters only during start-up. All of its ranks are inside a split,
// so any break may keep one away. A sub-group needs only its own ranks.
void FaultMonitor::refresh_parent() {
  const auto [kind, parent] = group_.origin;
  if (kind != Origin::kSplit && kind != Origin::kSubgroup) return;
  for (const Gossip::Entry& entry : node_.about(parent)) {
    const MembershipEvent& event = entry.event;
    if (kind == Origin::kSplit && event.kind == MembershipEvent::kBroke) {
      parent_broke_ = static_cast<commlib_status>(event.status);
    } else if (kind == Origin::kSubgroup && event.kind == MembershipEvent::kClosed &&
               rank_of_.contains(event.member)) {
      closed_parent_[rank_of_[event.member]] = entry;
    }
  }
}

Error FaultMonitor::check_waiting(const Call& call, Seconds looked, Seconds quiet, Reach reach) {
  polled_ += std::min(looked - std::exchange(looked_, looked), kLongestGap);
  return find_error(call, false, quiet, reach);
}

Error FaultMonitor::check_empty_probe(const Call& call) {
  refresh();
  const auto is_due = [](const auto& each) { return now() > each.second.learnt + kGrace; };
  if (std::ranges::none_of(lost_, is_due)) return {};
  std::vector<int> ranks;
  for (const auto& [rank, entry] : lost_) ranks.push_back(rank);
  return lost_error(call, ranks);
}

Error FaultMonitor::check_on_device(const Call& call) {
  refresh();
  if (lost_.contains(group_.rank)) return excluded_error(call);
  if (is_corrupted_) return disconnected_error(call);
  const auto first = first_break();
  return first == broke_.end() ? Error{} : relayed_error(call, first->first, first->second.event);
}

// Of several breaks, the first is the cause. Ranks that close after it are not to blame.
FaultMonitor::ByRank::const_iterator FaultMonitor::first_break() const {
  return std::ranges::min_element(broke_, {}, [](auto& entry) { return entry.second.learnt; });
}

bool FaultMonitor::have_all_left() {
  refresh();
  for (int r = 0; r < group_.size; ++r) {
    const bool has_left = closed_.contains(r) || lost_.contains(r) || left_.contains(r);
    if (!has_left && r != group_.rank) return false;
  }
  return true;
}

Error FaultMonitor::find_error(const Call& call, bool starting, Seconds quiet, Reach reach) {
  refresh();
  if (failure_) return failure_;
  // Whatever else this rank sees follows from that.
  if (lost_.contains(group_.rank)) return excluded_error(call);
  // Ranks that have ended since then are not the cause.
  if (is_corrupted_) return disconnected_error(call);
  const bool collective = call.is_collective();
  const auto noticed = [&](const Gossip::Entry& entry) {
    return noticed_.try_emplace(entry.serial, polled_).first->second;
  };
  const auto is_stalled = [&](Seconds known_since, Seconds grace) {
    return quiet > grace && polled_ > known_since + grace;
  };
  const auto ranks_where = [](const ByRank& entries, auto condition) {
    std::vector<int> ranks;
    for (const auto& [rank, entry] : entries) {
      if (condition(rank, entry)) ranks.push_back(rank);
    }
    return ranks;
  };

  // What a rank sent before it ended may be waiting here, however late its receive starts.
  const auto is_ended_sender = [&](const auto& each) {
    return (each.first == call.root || call.awaits_any_source()) &&
           each.second.event.status == MembershipEvent::kDied;
  };
  const bool sender_ended = call.is_receiving() && std::ranges::any_of(lost_, is_ended_sender);
  const auto is_due = [&](const Gossip::Entry& entry) {
    if (sender_ended) return is_stalled(noticed(entry), kGrace);
    // No collective that this rank has yet to start can have finished anywhere.
    if (starting) return collective || now() > entry.learnt + kGrace;
    return polled_ > noticed(entry) + kGrace;
  };
  std::vector<int> ranks = ranks_where(lost_, [&](int, auto& entry) { return is_due(entry); });
  if (!ranks.empty()) return lost_error(call, ranks_where(lost_, [](int, auto&) { return true; }));

  if (disconnected_ && lost_.empty()) return disconnected_error(call);

  if (const auto first = first_break(); first != broke_.end()) {
    const auto& [rank, entry] = *first;
    // Ctrl-C reaches the ranks one by one, and each should raise its own interrupt.
    const bool interrupted = entry.event.status == COMMLIB_INTERRUPTED;
    if (interrupted && !starting && polled_ < noticed(entry) + kLongGrace) return {};
    const bool cannot_finish = collective && call.number >= entry.event.value;
    return cannot_finish || is_due(entry) ? relayed_error(call, rank, entry.event) : Error{};
  }
  // A probe with a time limit of its own just finds nothing from ranks that have ended normally.
  if (!lost_.empty() || (call.is_timed_probe && call.may_idle)) return {};

  ranks = ranks_where(closed_, [&](int rank, auto& entry) {
    if (collective) return entry.event.value < call.number;
    // A rank that closes before its device has done its part announces a break.
    return rank == call.root && !call.launched && reach != Reach::kOpen &&
           is_stalled(noticed(entry), kGrace);
  });
  if (ranks.empty()) {
    ranks = ranks_where(left_, [&](int rank, auto& entry) {
      return (collective || rank == call.root) && is_stalled(noticed(entry), kLongGrace);
    });
  }
  if (call.awaits_any_source() && group_.size > 1 && reach != Reach::kOpen && have_all_left()) {
    const Seconds since = unreachable_since_.try_emplace(COMMLIB_ANY, polled_).first->second;
    if (is_stalled(since, kLongGrace)) ranks = peers_of(call);
  }
  if (ranks.empty() &&
      (reach == Reach::kDisconnected || lost_after_closing_.contains(call.awaited))) {
    // From now, however long the wait has been: the event that explains it may be about to arrive.
    const Seconds since = unreachable_since_.try_emplace(call.awaited, polled_).first->second;
    if (is_stalled(since, kLongGrace)) ranks = {call.awaited};
  }
  if (!ranks.empty()) return lost_error(call, ranks);

  if (call.kind != Kind::kConnect) return {};
  if (!closed_parent_.empty()) {
    // A rank may close the parent as soon as its own start-up is over. It then answers the probe.
    if (probed_.load() < kStartUp) probe_progress(kStartUp);
    const std::vector<int> missing = absent(kStartUp);
    ranks = ranks_where(closed_parent_, [&](int rank, auto& entry) {
      return is_stalled(noticed(entry), kLongGrace) && std::ranges::count(missing, rank) &&
             !closed_.contains(rank);
    });
    if (!ranks.empty()) return closed_parent_error(call, ranks);
  }
  if (parent_broke_ && quiet > kLongGrace) {
    return {parent_broke_ == COMMLIB_PEER_LOST ? COMMLIB_PEER_LOST : COMMLIB_FAILED,
            "the communicator broke while it was being split"};
  }
  return {};
}

Error FaultMonitor::check_dead_shm_peer(const Call& call, Seconds quiet_since) const {
  // It receives shared memory from the control thread, which may still deliver it.
  if (call.kind == Kind::kConnect) return {};
  const auto failure = lost_.find(call.awaited);
  if (failure == lost_.end() || !group_.is_near(call.awaited)) return {};
  if (failure->second.event.status != MembershipEvent::kDied ||
      failure->second.learnt >= quiet_since)
    return {};
  std::vector<int> ranks;
  for (const auto& [rank, entry] : lost_) ranks.push_back(rank);
  return lost_error(call, ranks);
}

Error FaultMonitor::lost_error(const Call& call, std::vector<int> ranks) const {
  size_t closed = 0, shrinking = 0, silent = 0, partitioned = 0;
  for (const int rank : ranks) {
    const ByRank& failures = closed_.contains(rank) ? lost_after_closing_ : lost_;
    const auto failure =
        failures.contains(rank) ? failures.at(rank).event.status : MembershipEvent::kDied;
    closed += closed_.contains(rank);
    shrinking +=
        closed_.contains(rank) && closed_.at(rank).event.status == MembershipEvent::kShrinking;
    silent += failure != MembershipEvent::kDied;
    partitioned += failure == MembershipEvent::kPartitioned;
  }
  std::string cause = " died or was cut off";
  bool exited = false;
  if (silent && silent == ranks.size()) {
    cause = cat(
        " on ", hosts_of(ranks), " did not respond for ", node_.job().heartbeat_timeout,
        partitioned ? " s (frozen, or it is this host that is cut off)" : " s (frozen or cut off)");
  } else if (shrinking && shrinking == ranks.size()) {
    cause = " called shrink";
  } else if (closed == ranks.size()) {
    cause = " exited or closed the communicator";
    exited = true;
  }
  Error error = call_error(COMMLIB_PEER_LOST, naming().format(ranks) + cause, call, ranks);
  error.exited = exited;
  return error;
}

Error FaultMonitor::closed_parent_error(const Call& call, const std::vector<int>& ranks) const {
  const bool exited = std::ranges::all_of(ranks, [&](int rank) {
    return closed_parent_.at(rank).event.status == MembershipEvent::kFinal;
  });
  const char* cause = exited ? " exited or closed the parent communicator" : " called shrink";
  Error error = call_error(COMMLIB_PEER_LOST, naming().format(ranks) + cause, call, ranks);
  error.exited = exited;
  return error;
}

std::string FaultMonitor::hosts_of(const std::vector<int>& ranks) const {
  std::set<std::string> names;
  for (const int rank : ranks) names.insert(node_.job().members[group_.members[rank]].host_name);
  if (names.size() > 3) return cat(names.size(), " hosts");
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + name;
  return text;
}

Error FaultMonitor::excluded_error(const Call& call) const {
  const std::string cause =
      lost_.at(group_.rank).event.status == MembershipEvent::kDied
          ? "their connection to it ended"
          : cat("it did not respond for ", node_.job().heartbeat_timeout, " s");
  Error error = call_error(
      COMMLIB_PEER_LOST,
      cat("the others excluded this rank, rank ", naming().of(group_.rank), ", when ", cause), call,
      {group_.rank}, "close it.");
  error.excluded = true;
  return error;
}

// Neither end is more at fault than the other, so a rank that is neither names both.
Error FaultMonitor::disconnected_error(const Call& call) const {
  const auto [one, other] = *disconnected_;
  const auto [low, high] = std::minmax(one, other);
  const std::string fault =
      is_corrupted_
          ? " failed authentication (its bytes were altered on the way, by a fault or an attack)"
          : cat(" was stalled for ", node_.job().heartbeat_timeout,
                " s, though both are alive (a cut link, or a firewall)");
  return call_error(COMMLIB_PEER_LOST,
                    cat("a connection between rank ", naming().of(low), " on ", hosts_of({low}),
                        " and rank ", naming().of(high), " on ", hosts_of({high}), fault),
                    call, one == group_.rank ? std::vector{other} : std::vector{low, high});
}

Error FaultMonitor::relayed_error(const Call& call, int rank, const MembershipEvent& event) const {
  std::vector<int> ranks;
  for (const auto& [blamed, entry] : blamed_) {
    if (entry.event.status == event.status) ranks.push_back(blamed);
  }
  const auto status = static_cast<commlib_status>(event.status);
  if (status == COMMLIB_PEER_LOST) return lost_error(call, ranks);
  const std::string cause =
      status == COMMLIB_TIMEOUT
          ? "timed out waiting for " + (ranks.empty() ? "the GPU" : naming().format(ranks))
      : status == COMMLIB_INTERRUPTED ? "was interrupted inside a call"
      : status == COMMLIB_NO_MEMORY   ? "ran out of memory inside a call"
                                      : "failed inside a call";
  return call_error(status == COMMLIB_TIMEOUT ? status : COMMLIB_FAILED,
                    cat("rank ", naming().of(rank), " ", cause), call, ranks);
}

void FaultMonitor::announce_break(const Error& error, uint64_t number) {
  refresh();
  if (!broke_.empty()) return;  // every rank gets the earlier break
  for (const int rank : error.ranks) publish(MembershipEvent::kBlamed, rank, number, error.status);
  publish(MembershipEvent::kBroke, group_.rank, number, error.status);
}

}  // namespace commlib
