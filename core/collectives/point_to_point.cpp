// An envelope says what is being sent, and holds a small tensor itself. A large one follows only
// when the receiver has answered that it fits: from device to device if each side has its own, and
// otherwise over the transport. A host tensor that is expected, or of medium size, is sent eagerly
// with no answer. On one host, a large one may instead be copied through a mapping, or be read by
// CMA before the answer.
#include "collectives/point_to_point.h"

#include <cstring>

#include "base/text.h"
#include "collectives/messages.h"
#include "collectives/thresholds.h"

namespace commlib {

// An envelope is this, and then the content or else its Location.
struct PointToPoint::Header {
  uint64_t bytes;
  // Packed, so that a message of 8 bytes fills just one cache line of a ring.
  uint64_t serial : 48;
  uint64_t dtype : 8;
  uint64_t follows : 8;  // the content is sent eagerly

  static Header of(const Call& call) {
    Header header;
    std::memcpy(&header, call.envelope.data(), sizeof header);
    return header;
  }
  bool holds_content() const { return bytes <= thresholds::kBufferedSend; }
  bool fits(const View& out) const {
    return int(dtype) == out.shape().dtype && bytes == out.bytes();
  }
};

namespace {

using Stage = Call::Stage;

struct Location {
  commlib_device_identity device;
  CmaRegion region;
  Offer input;
};

struct Answer {
  uint32_t wants_content, is_direct;
  uint64_t is_reading = false;  // and will answer again
  DeviceMessages::Proposal proposal = {};
  MappedMessages::Division division = {};
};

uint64_t envelope_tag(const Call& call) { return kEnvelopeTag | call.route() | call.tag; }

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

Error mismatch(const Call& call, int dtype, size_t bytes) {
  const DtypeInfo sent = kDtypes[dtype];
  return {COMMLIB_MISMATCH,
          cat("rank ", call.naming->of(call.root), call.naming->suffix(), " sent ",
              bytes / sent.size, " elements of ", sent.name, " with tag ", call.tag,
              ", but out is ", call.out.shape().text(),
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
    // A send that waits for its device must not be overtaken by a later one with the same tag.
    const bool reads_device = call.device && call.in.bytes() <= thresholds::kBufferedSend;
    const uint64_t key = uint64_t(call.root) << 32 | call.tag;
    if (call.stage == Stage::kNew && (reads_device || queued_sends_.front(key))) {
      join_queue(queued_sends_, key, call);
    }
    if (call.stage == Stage::kQueued) {
      if (!is_first_or_park(queued_sends_, call)) return {};
      if (reads_device) return send_from_device(call);
      leave_queue(queued_sends_, call);
    }
    if (mapped_.serves(call, call.in.bytes())) return send_offering(call);
    post_envelope(call);
  }
  if (!is_done_or_park(call, call.transfer)) return {};
  const Header header = Header::of(call);
  return header.holds_content() ? Task() : send_content(call, header);
}

void PointToPoint::post_envelope(Call& call, const Offer& input) {
  const int peer = call.root;
  const size_t bytes = call.in.bytes();
  const bool follows = !call.device && (call.options.is_expected ||
                                        (call.in.dense() && bytes <= thresholds::kEagerSend));
  const Header header = {bytes, ++sends_, uint8_t(call.in.shape().dtype), follows};
  std::byte* envelope =
      call.envelope.reset(sizeof header + (header.holds_content() ? bytes : sizeof(Location)));
  std::memcpy(envelope, &header, sizeof header);
  if (header.holds_content()) {
    call.in.read(0, bytes, envelope + sizeof header);
  } else {
    const bool exposes = group_.is_near(peer) && cma_.is_worthwhile(bytes);
    const Location location = {identity_of(call), cma_.expose(exposes ? call.in.dense() : nullptr),
                               input};
    std::memcpy(envelope + sizeof header, &location, sizeof location);
    call.promised = call.device != nullptr;
  }
  call.stage = Stage::kPosted;
  post_send(transport_, call.transfer, peer, envelope_tag(call), envelope, call.envelope.size(),
            false);
}

// For a small tensor.
Task PointToPoint::send_from_device(Call& call) {
  co_await DeviceBackend::ready(call);
  leave_queue(queued_sends_, call);
  post_envelope(call);
  co_await completion(call, call.transfer);
}

// For a large tensor that the receiver may be able to map.
Task PointToPoint::send_offering(Call& call) {
  PeerAccess::Grant input(mapped_.access());
  input.begin(call.in);
  post_envelope(call, input.offer());
  co_await completion(call, call.transfer);
  co_await send_content(call, Header::of(call));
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

// Of the ranks whose message is there, the one that was served longest ago.
std::optional<int> PointToPoint::next_sender(uint64_t tag) {
  std::optional<int> found;
  for (int r = 0; r < group_.size; ++r) {
    if ((!found || last_served_[r] < last_served_[*found]) && transport_.has_message(r, tag)) {
      found = r;
    }
  }
  return found;
}

void PointToPoint::listen_to_all(bool starts) {
  if (starts ? listeners_++ : --listeners_) return;
  for (int r = 0; r < group_.size; ++r) transport_.listen(r, starts);
}

void PointToPoint::on_arrival(uint64_t tag) {
  if (const Transfer* first = queued_receives_.front(tag)) first->waiter->wake();
}

// Any message with its tag would go to a receive from any source, so later receives wait behind it.
// Returns false if the call has to wait.
bool PointToPoint::find_source(Call& call) {
  const uint64_t tag = envelope_tag(call);
  if (call.stage == Stage::kNew) {
    if (!call.awaits_any_source() && !queued_receives_.front(tag)) return true;
    join_queue(queued_receives_, tag, call);
    if (!call.awaits_any_source()) call.awaited = call.root;
  }
  if (!is_first_or_park(queued_receives_, call)) return false;
  if (call.awaits_any_source()) {
    if (std::exchange(call.stage, Stage::kFirstInQueue) == Stage::kQueued) {
      listen_to_all(true);
      // Unless the transport is polled first, a sender whose messages have been read already would
      // always win.
      call.yield();
      return false;
    }
    const std::optional<int> sender = next_sender(tag);
    if (!sender) {
      call.park();
      return false;
    }
    listen_to_all(false);
    last_served_[*sender] = ++served_;
    call.set_peer(*sender);
  }
  leave_queue(queued_receives_, call);
  return true;
}

Task PointToPoint::receive(Call& call) {
  if (call.stage != Stage::kPosted) {
    if (!find_source(call)) return {};
    if (call.options.source) *call.options.source = call.root;
    call.stage = Stage::kPosted;
    call.transfer = {.tag = envelope_tag(call),
                     .size = sizeof(Header) + thresholds::kBufferedSend,
                     .peer = call.root,
                     .buffer = &call.envelope};
    transport_.receive(call.transfer);
  }
  if (!is_done_or_park(call, call.transfer)) return {};

  const size_t size = call.envelope.size();
  const Header header = size < sizeof header ? Header{} : Header::of(call);
  if (!is_dtype(header.dtype) ||
      size != sizeof header + (header.holds_content() ? header.bytes : sizeof(Location))) {
    throw Error{COMMLIB_FAILED, "a peer sent a damaged envelope"};
  }
  if (!header.holds_content()) return receive_content(call, header);
  if (!header.fits(call.out)) {
    call.error = mismatch(call, header.dtype, header.bytes);
  } else if (call.device) {
    return receive_to_device(call, header);
  } else {
    call.out.write(0, header.bytes, call.envelope.data() + sizeof header);
  }
  return {};
}

// For a small tensor.
Task PointToPoint::receive_to_device(Call& call, Header header) {
  co_await DeviceBackend::ready(call);
  call.out.write(0, header.bytes, call.envelope.data() + sizeof header);
}

// For a large tensor, once its envelope has come.
Task PointToPoint::receive_content(Call& call, Header header) {
  const int peer = call.root;
  const uint64_t serial = header.serial | call.route();
  const bool fits = header.fits(call.out);
  Transfer& message = call.transfer;
  Location location;
  std::memcpy(&location, call.envelope.data() + sizeof header, sizeof location);
  const bool direct = fits && !call.options.is_private &&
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
    call.error = mismatch(call, header.dtype, header.bytes);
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
