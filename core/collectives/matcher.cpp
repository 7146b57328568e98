#include "collectives/matcher.h"

#include "collectives/messages.h"

namespace commlib {
namespace {

uint64_t queue_key(int source, int tag) { return uint64_t{uint32_t(source)} << 32 | uint32_t(tag); }

}  // namespace

Matcher::Matcher(int ranks, Transport& transport) : transport_(transport), senders_(ranks) {
  transport_.set_observer(*this);
}

uint64_t Matcher::tag_of(const Call& call) {
  if (call.tag >= 0) return kEnvelopeTag | call.tag;
  return call.tag == COMMLIB_ANY ? kAnyEnvelope : kUnlistedTag;
}

// Visits the first call of each queue that matches such a message.
template <class Visit>
void Matcher::for_first_calls(int peer, uint64_t tag, Visit visit) const {
  if (waiting_.empty()) return;
  for (const int source : {peer, COMMLIB_ANY}) {
    for (const int wanted : {static_cast<int>(tag), COMMLIB_ANY}) {
      if (const Transfer* first = waiting_.front(queue_key(source, wanted))) visit(*first);
    }
  }
}

void Matcher::on_arrival(int peer, uint64_t tag) {
  for_first_calls(peer, tag, [](const Transfer& first) { first.waiter->wake(); });
}

void Matcher::listen(int source, bool starts) {
  if (source != COMMLIB_ANY) return transport_.listen(source, starts);
  if (starts ? any_source_calls_++ : --any_source_calls_) return;
  for (int r = 0; r < std::ssize(senders_); ++r) transport_.listen(r, starts);
}

void Matcher::join(Call& call) {
  call.transfer = {.tag = queue_key(call.root, call.tag), .size = ++joined_, .waiter = &call};
  call.stage = Call::Stage::kQueued;
  if (call.root != COMMLIB_ANY) call.awaited = call.root;
  waiting_.push(call.transfer);
  listen(call.root, true);
}

void Matcher::leave(Call& call) {
  waiting_.remove(call.transfer);
  listen(call.root, false);
  if (const Transfer* next = waiting_.front(call.transfer.tag)) next->waiter->wake();
}

std::optional<Matcher::Candidate> Matcher::first_from(int peer, uint64_t tag) {
  const Probed* probed = probed_count_ ? senders_[peer].probed.find(tag) : nullptr;
  const std::optional<Arrival> arrival = transport_.find(peer, tag);
  if (probed && (!arrival || probed->order < arrival->order))
    return Candidate{*probed, peer, probed};
  return arrival ? std::optional(Candidate{*arrival, peer, nullptr}) : std::nullopt;
}

// A message that a probe has reported comes first, and then the sender that was served longest ago.
std::optional<Matcher::Candidate> Matcher::choose(const Call& call) {
  const uint64_t tag = tag_of(call);
  if (call.root != COMMLIB_ANY) return first_from(call.root, tag);
  const auto turn = [&](const Candidate& each) {
    return std::pair(!each.probed, senders_[each.peer].last_served);
  };
  std::optional<Candidate> best;
  for (int r = 0; r < std::ssize(senders_); ++r) {
    const std::optional<Candidate> first = first_from(r, tag);
    if (first && (!best || turn(*first) < turn(*best))) best = first;
  }
  return best;
}

bool Matcher::match_in_turn(Call& call, bool is_plain) {
  if (call.stage == Call::Stage::kNew) {
    if (call.tag == COMMLIB_LIBRARY_TAG) return true;
    const Probed* probed =
        call.root == COMMLIB_ANY ? nullptr : senders_[call.root].probed.find(tag_of(call));
    bool is_contested = !is_plain || (probed && !probed->is_complete);
    if (is_plain) for_first_calls(call.root, tag_of(call), [&](auto&) { is_contested = true; });
    if (!is_contested) return true;
    join(call);
    // Unless the transport is polled first, a sender whose messages have been read already would
    // always win.
    call.yield();
    return false;
  }

  const bool is_first = waiting_.front(call.transfer.tag) == &call.transfer;
  const std::optional<Candidate> message = is_first ? choose(call) : std::nullopt;
  if (!message && call.gives_up) {
    leave(call);
    call.error = cancelled();
    return false;
  }
  if (!message || (message->probed && !message->probed->is_complete)) {
    call.park();
    return false;
  }
  bool is_earliest = true;
  for_first_calls(message->peer, message->tag, [&](const Transfer& first) {
    is_earliest &= first.size >= call.transfer.size;
    first.waiter->wake();
  });
  if (!is_earliest) {
    call.yield();
    return false;
  }

  leave(call);
  call.set_peer(message->peer);
  call.tag = static_cast<int>(message->tag);
  if (message->probed) return true;
  senders_[message->peer].last_served = ++served_;
  if (call.kind == Kind::kProbe) {
    senders_[message->peer].probed.add(std::unique_ptr<Probed>(new Probed{{*message, {}}}));
    ++probed_count_;
  }
  return true;
}

std::unique_ptr<Matcher::Probed> Matcher::take_probed(const Call& receive) {
  if (!probed_count_) return nullptr;
  std::unique_ptr<Probed> probed = senders_[receive.root].probed.take(tag_of(receive));
  probed_count_ -= probed != nullptr;
  return probed;
}

void Matcher::complete(const Call& probe) {
  probed(probe).is_complete = true;
  on_arrival(probe.root, tag_of(probe));
}

}  // namespace commlib
