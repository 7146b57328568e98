// An envelope says what is being sent, and holds a small tensor itself. A large one follows only
// when the receiver has answered that it fits: from device to device if each side has its own, and
// otherwise over the transport. A host tensor that is expected, or of medium size, is sent eagerly
// with no answer. On one host, a large one may instead be copied through a mapping, or be read by
// CMA before the answer.
//
// A private message to a peer on a plugin's network leaves only a notice there, which keeps its
// place among the others. Its envelope and content go over the private route.
#include "collectives/point_to_point.h"

#include <cstring>

#include "base/text.h"
#include "collectives/messages.h"
#include "collectives/thresholds.h"

namespace commlib {

namespace {

using Stage = Call::Stage;

using envelope::Location;

struct Answer {
  uint32_t wants_content, is_direct;
  uint64_t is_reading = false;  // and will answer again
  DeviceMessages::Proposal proposal = {};
  MappedMessages::Division division = {};
};

// A notice is a number, and shorter than any envelope.
using Notice = uint32_t;

// It has the user's tag too, so whoever alters a notice cannot move a message to another tag.
uint64_t private_envelope_tag(const Call& call, Notice notice) {
  return kUnlistedTag | kPrivateTag | uint64_t{notice % (1 << 27)} << 32 | uint32_t(call.tag);
}

// Zeros on the host.
commlib_device_identity identity_of(const Call& call) {
  return call.device ? call.device->identity() : commlib_device_identity{};
}

bool joins_two_devices(const Call& call, const commlib_device_identity& theirs) {
  const commlib_device_identity mine = identity_of(call), host = {};
  return call.device && std::memcmp(&theirs, &host, sizeof host) != 0 &&
         std::memcmp(&theirs, &mine, sizeof mine) != 0;
}

Task discard(Transport& transport, Call& call, uint64_t tag, int peer, size_t bytes) {
  std::byte* sink = call.scratch.reserve(thresholds::kChunk);
  Transfer chunk;
  for (size_t at = 0; at < bytes; at += thresholds::kChunk) {
    post_receive(transport, chunk, peer, tag, sink, std::min(bytes - at, thresholds::kChunk), true);
    co_await completion(call, chunk);
  }
}

Error dropped(const Call& call, const Shape& sent, const std::string& reason) {
  return {COMMLIB_MISMATCH,
          cat("rank ", call.naming->of(call.root), call.naming->suffix(), " sent ",
              sent.bytes() / sent.item(), " elements of ", find_dtype(sent.dtype)->name,
              " with tag ", call.tag, ", but ", reason,
              "\nThe message was dropped, and the communicator can still be used.")};
}

// A call's transfer is not posted yet, and so can hold its place in a queue.
void join_queue(TaggedQueues<Transfer>& queues, uint64_t key, Call& call) {
  call.transfer = {.tag = key, .waiter = &call};
  call.stage = Stage::kQueued;
  queues.push(call.transfer);
}

// Otherwise the call is parked until it is.
bool is_first_or_park(const TaggedQueues<Transfer>& queues, Call& call) {
  if (queues.front(call.transfer.tag) == &call.transfer) return true;
  call.park();
  return false;
}

void leave_queue(TaggedQueues<Transfer>& queues, Call& first) {
  queues.pop(first.transfer.tag);
  if (const Transfer* next = queues.front(first.transfer.tag)) next->waiter->wake();
}

}  // namespace

Task PointToPoint::send(Call& call) {
  if (call.stage != Stage::kPosted) {
    // A send that waits for its device must not be overtaken by a later one to the same peer.
    const bool reads_device = call.device && call.in.bytes() <= thresholds::kBufferedSend;
    if (call.stage == Stage::kNew && (reads_device || queued_sends_.front(call.root))) {
      join_queue(queued_sends_, call.root, call);
    }
    if (call.stage == Stage::kQueued) {
      if (!is_first_or_park(queued_sends_, call)) return {};
      if (!reads_device) leave_queue(queued_sends_, call);
    }
    call.avoids_fabric = call.options.is_private && is_on_fabric(call.root);
    if (reads_device || call.avoids_fabric) return send_in_steps(call, reads_device);
    if (mapped_.serves(call, call.in.bytes())) return send_offering(call);
    post_envelope(call, Matcher::tag_of(call));
  }
  if (!is_done_or_park(call, call.transfer)) return {};
  const Header header = envelope::header_of(call.envelope);
  return header.holds_content() ? Task() : send_content(call, header);
}

void PointToPoint::post_envelope(Call& call, uint64_t tag, const Offer& input) {
  const int peer = call.root;
  const size_t bytes = call.in.bytes();
  const bool follows = !call.device && (call.options.is_expected ||
                                        (call.in.dense() && bytes <= thresholds::kEagerSend));
  std::byte* const tail = envelope::write(call.envelope, call.in, ++sends_, follows);
  if (bytes <= thresholds::kBufferedSend) {
    call.in.read(0, bytes, tail);
  } else {
    const bool exposes = group_.is_near(peer) && cma_.is_worthwhile(bytes);
    const Location location = {identity_of(call), cma_.expose(exposes ? call.in.dense() : nullptr),
                               input};
    std::memcpy(tail, &location, sizeof location);
    call.promised = call.device != nullptr;
  }
  call.stage = Stage::kPosted;
  post_send(transport_, call.transfer, peer, tag, call.envelope.data(), call.envelope.size(),
            false);
}

// For a small tensor on a device, and for a message that needs a notice.
Task PointToPoint::send_in_steps(Call& call, bool reads_device) {
  if (reads_device) {
    co_await DeviceBackend::ready(call);
    leave_queue(queued_sends_, call);
  }
  uint64_t tag = Matcher::tag_of(call);
  if (call.avoids_fabric) {
    const auto notice = static_cast<Notice>(++sends_);
    post_send(transport_, call.transfer, call.root, tag, &notice, sizeof notice, false);
    co_await completion(call, call.transfer);
    tag = private_envelope_tag(call, notice);
  }
  post_envelope(call, tag);
  co_await completion(call, call.transfer);
  const Header header = envelope::header_of(call.envelope);
  if (!header.holds_content()) co_await send_content(call, header);
}

// For a large tensor that the receiver may be able to map.
Task PointToPoint::send_offering(Call& call) {
  PeerAccess::Grant input(mapped_.access());
  input.begin(call.in);
  post_envelope(call, Matcher::tag_of(call), input.offer());
  co_await completion(call, call.transfer);
  co_await send_content(call, envelope::header_of(call.envelope));
  input.end();
}

// For a large tensor, once its envelope has gone.
Task PointToPoint::send_content(Call& call, Header header) {
  const int peer = call.root;
  const uint64_t serial = header.serial | call.route();
  const bool is_expected = call.options.is_expected && !call.device;
  Transfer& message = call.transfer;
  if (header.follows && call.in.dense() && header.bytes <= thresholds::kEagerSend) {
    // The transport holds it back if the peer has too many unmatched messages.
    post_send(transport_, message, peer, kContentTag | serial, call.in.dense(), call.in.bytes(),
              is_expected, true);
    co_return co_await completion(call, message);
  }
  Answer answer = {is_expected, false, !is_expected};
  while (answer.is_reading) {
    post_receive(transport_, message, peer, kAnswerTag | serial, &answer, sizeof answer);
    co_await completion(call, message);
  }
  if (answer.division && mapped_.access().is_peer(peer)) {
    co_await mapped_.send(call, serial, answer.division);
  } else if (answer.is_direct && call.device) {
    DeviceMessages::Proposal mine;
    co_await devices_.propose(call, serial, mine);
    post_send(transport_, message, peer, kContentTag | serial, &mine, sizeof mine, true);
    co_await completion(call, message);
    co_await devices_.carry(call, mine, answer.proposal);
  } else if (answer.wants_content) {
    co_await DeviceBackend::ready(call);
    co_await transfer(transport_, call, kContentTag | serial,
                      {&call.in, {0, call.in.bytes()}, peer}, {}, call.scratch);
  }
}

void PointToPoint::await_envelope(Call& call, uint64_t tag, Transfer::Buffer& buffer) {
  call.stage = Stage::kPosted;
  call.transfer = {.tag = tag, .size = envelope::kLargest, .peer = call.root, .buffer = &buffer};
  transport_.receive(call.transfer);
}

// If not, the call is parked until it has. It follows a notice to the private route.
bool PointToPoint::has_envelope(Call& call) {
  if (!is_done_or_park(call, call.transfer)) return false;
  Transfer::Buffer& buffer = *call.transfer.buffer;
  if (buffer.size() != sizeof(Notice) || call.avoids_fabric) return true;
  Notice notice;
  std::memcpy(&notice, buffer.data(), sizeof notice);
  call.avoids_fabric = true;
  call.may_idle = false;
  await_envelope(call, private_envelope_tag(call, notice), buffer);
  return is_done_or_park(call, call.transfer);
}

void PointToPoint::probe(Call& call) {
  if (call.stage != Stage::kPosted && !matcher_.match(call)) return;
  Matcher::Probed& probed = matcher_.probed(call);
  if (!probed.is_complete) {
    call.may_idle = false;
    if (call.stage != Stage::kPosted) await_envelope(call, probed.tag, probed.envelope);
    if (!has_envelope(call)) return;
    probed.is_private = call.avoids_fabric;
    matcher_.complete(call);
  }
  Shape sent;
  envelope::read(probed.envelope, sent);
  call.out.assign_dense(nullptr, sent);
}

Task PointToPoint::receive(Call& call) {
  if (call.stage != Stage::kPosted) {
    if (!matcher_.match(call)) return {};
    if (const auto probed = matcher_.take_probed(call)) {
      call.envelope = probed->envelope;
      call.avoids_fabric = probed->is_private;
      return open_envelope(call);
    }
    await_envelope(call, Matcher::tag_of(call), call.envelope);
  }
  // After its notice, a receive is matched though its envelope has yet to come.
  if (std::exchange(call.gives_up, false) && !call.avoids_fabric && !call.transfer.done &&
      transport_.cancel(call.transfer)) {
    call.error = cancelled();
    return {};
  }
  return has_envelope(call) ? open_envelope(call) : Task();
}

Task PointToPoint::open_envelope(Call& call) {
  call.may_idle = false;
  if (call.options.source) *call.options.source = call.root;
  if (call.options.received_tag) *call.options.received_tag = call.tag;
  Shape sent;
  envelope::read(call.envelope, sent);
  const Header header = envelope::header_of(call.envelope);
  const bool is_exposed = call.options.is_private && !call.avoids_fabric && is_on_fabric(call.root);
  if (!call.out && !is_exposed) call.allocate_out(sent);
  if (is_exposed || sent.dtype != call.out.shape().dtype || header.bytes != call.out.bytes()) {
    Error refusal =
        dropped(call, sent,
                is_exposed ? "this receive takes only a private message, such as an object"
                           : "out is " + call.out.shape().text());
    if (!header.holds_content()) return receive_content(call, header, std::move(refusal));
    call.error = std::move(refusal);
    return {};
  }
  if (!header.holds_content()) return receive_content(call, header, {});
  if (call.device) return receive_to_device(call);
  call.out.write(0, header.bytes, envelope::tail_of(call.envelope));
  return {};
}

// For a small tensor.
Task PointToPoint::receive_to_device(Call& call) {
  co_await DeviceBackend::ready(call);
  call.out.write(0, call.out.bytes(), envelope::tail_of(call.envelope));
}

// For a large tensor, once its envelope has come. With a refusal, it is dropped.
Task PointToPoint::receive_content(Call& call, Header header, Error refusal) {
  const int peer = call.root;
  const uint64_t serial = header.serial | call.route();
  const bool fits = !refusal;
  Transfer& message = call.transfer;
  Location location;
  std::memcpy(&location, envelope::tail_of(call.envelope), sizeof location);
  const bool direct = fits && !call.options.is_private && !call.avoids_fabric &&
                      joins_two_devices(call, location.device) && devices_.can_reach(peer);
  Answer answer = {fits, direct, false};
  if (direct) co_await devices_.propose(call, serial, answer.proposal);
  call.promised = direct;
  // Before the answer, which promises that the content will be taken at once.
  if (fits && !direct) co_await DeviceBackend::ready(call);
  MappedMessages::Receipt receipt(mapped_);
  if (fits && !header.follows && mapped_.serves(call, header.bytes)) {
    answer.division = mapped_.divide(call, location.input, receipt);
  }
  bool used_cma = false;
  if (!header.follows) {
    used_cma = fits && !answer.division && location.region && group_.is_near(peer);
    for (size_t at = 0; at == 0 || answer.is_reading; at += thresholds::kDirectRound) {
      if (used_cma) {
        const Part part = Part{0, header.bytes}.piece(at, thresholds::kDirectRound);
        co_await read_cma(cma_, call, location.region, at, {&call.out, part, peer}, call.scratch,
                          used_cma);
        answer.wants_content = !used_cma;
        answer.is_reading = used_cma && at + part.size < header.bytes;
      }
      post_send(transport_, message, peer, kAnswerTag | serial, &answer, sizeof answer, true);
      co_await completion(call, message);
    }
  }
  if (!fits) {
    if (header.follows) {
      co_await discard(transport_, call, kContentTag | serial, peer, header.bytes);
    }
    call.error = std::move(refusal);
  } else if (answer.division) {
    co_await mapped_.receive(call, serial, answer.division, receipt);
  } else if (direct) {
    DeviceMessages::Proposal theirs;
    post_receive(transport_, message, peer, kContentTag | serial, &theirs, sizeof theirs);
    co_await completion(call, message);
    co_await devices_.carry(call, answer.proposal, theirs);
  } else if (!used_cma) {
    co_await transfer(transport_, call, kContentTag | serial, {},
                      {&call.out, {0, header.bytes}, peer}, call.scratch);
  }
  receipt.output.end();
}

}  // namespace commlib
