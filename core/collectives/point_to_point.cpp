// An envelope says what is being sent, and holds a small tensor itself. A large one follows only
// when the receiver has answered that it fits: from device to device if each side has its own, and
// otherwise over the transport. A host tensor that is expected, or of medium size, is sent eagerly
// with no answer. On one host, the receiver may instead read a large one by CMA, and then answers.
#include "collectives/point_to_point.h"

#include <cstring>

#include "base/text.h"
#include "collectives/messages.h"
#include "collectives/thresholds.h"

namespace commlib {
namespace {

struct Envelope {
  struct {
    uint64_t serial;
    uint64_t bytes;
    int32_t dtype;
    uint32_t follows;  // the content is sent eagerly
  } header;
  std::byte content[thresholds::kBufferedSend];  // or else its Location

  bool holds_content() const { return header.bytes <= sizeof content; }
};

struct Location {
  commlib_device_identity device;
  CmaRegion region;
};

struct Answer {
  uint32_t wants_content, is_direct;
  uint64_t is_reading = false;  // and will answer again
  DeviceMessages::Proposal proposal = {};
};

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

}  // namespace

// A send that waits for its device must not be overtaken by a later one with the same tag.
Task PointToPoint::wait_in_order(Call& call, uint64_t serial, bool reads_device) {
  const auto place = queued_sends_.emplace(call.root, call.tag, serial).first;
  if (reads_device) co_await DeviceBackend::ready(call);
  co_await call.fiber.until(
      [&] { return queued_sends_.lower_bound({call.root, call.tag, 0}) == place; });
  queued_sends_.erase(place);
}

Task PointToPoint::send(Call& call) {
  const int peer = call.root;
  const uint64_t serial = ++sends_;
  Envelope envelope;
  const bool is_expected = call.options.is_expected && !call.device;
  const bool is_eager =
      call.in.dense() && !call.device && call.in.bytes() <= thresholds::kEagerSend;
  envelope.header = {serial, call.in.bytes(), call.in.shape().dtype, is_expected || is_eager};
  const bool reads_device = call.device && envelope.holds_content();
  if (reads_device || !queued_sends_.empty()) co_await wait_in_order(call, serial, reads_device);
  size_t enclosed = call.in.bytes();
  if (envelope.holds_content()) {
    call.in.read(0, enclosed, envelope.content);
  } else {
    const bool exposes = group_.is_near(peer) && cma_.is_worthwhile(call.in.bytes());
    const Location location = {identity_of(call), cma_.expose(exposes ? call.in.dense() : nullptr)};
    std::memcpy(envelope.content, &location, enclosed = sizeof location);
    call.promised = call.device != nullptr;
  }
  Transfer message;
  post_send(transport_, message, peer, kEnvelopeTag | call.tag, &envelope,
            sizeof envelope.header + enclosed, false);
  co_await completion(call, message);
  if (envelope.holds_content()) co_return;

  if (is_eager) {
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
  if (answer.is_direct && call.device) {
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

// Any message with its tag would go to a receive from any source, so later receives wait behind it.
Task PointToPoint::find_source(Call& call) {
  const uint64_t serial = ++receives_;
  const auto place = queued_receives_.emplace(call.tag, serial).first;
  if (!call.awaits_any_source()) call.awaited = call.root;
  co_await call.fiber.until([&] { return queued_receives_.lower_bound({call.tag, 0}) == place; });
  if (call.awaits_any_source()) {
    for (int r = 0; r < group_.size; ++r) transport_.listen(r, true);
    // The driver polls the transport before it asks again. Without that, a sender whose messages
    // have been read already would always win.
    std::optional<int> sender;
    bool has_polled = false;
    co_await call.fiber.until([&] {
      return std::exchange(has_polled, true) && (sender = next_sender(kEnvelopeTag | call.tag));
    });
    for (int r = 0; r < group_.size; ++r) transport_.listen(r, false);
    last_served_[*sender] = serial;
    call.set_peer(*sender);
  }
  queued_receives_.erase(place);
}

Task PointToPoint::receive(Call& call) {
  if (call.awaits_any_source() || !queued_receives_.empty()) co_await find_source(call);
  const int peer = call.root;
  if (call.options.source) *call.options.source = peer;
  Envelope envelope;
  Transfer message;
  post_receive(transport_, message, peer, kEnvelopeTag | call.tag, &envelope, sizeof envelope);
  co_await completion(call, message);
  const auto header = envelope.header;
  if (!is_dtype(header.dtype)) throw Error{COMMLIB_FAILED, "a peer sent a damaged envelope"};
  const bool fits = header.dtype == call.out.shape().dtype && header.bytes == call.out.bytes();

  Location location = {};
  if (!envelope.holds_content()) std::memcpy(&location, envelope.content, sizeof location);
  const bool direct = fits && joins_two_devices(call, location.device);
  Answer answer = {fits, direct, false};
  if (direct) co_await devices_.propose(call, header.serial, answer.proposal);
  call.promised = direct;
  // Before the answer, which promises that the content will be taken at once.
  if (fits && !direct) co_await DeviceBackend::ready(call);
  bool used_cma = false;
  if (!envelope.holds_content() && !header.follows) {
    used_cma = fits && location.region && group_.is_near(peer);
    for (size_t at = 0; at == 0 || answer.is_reading; at += thresholds::kDirectRound) {
      if (used_cma) {
        const Part part = Part{0, header.bytes}.piece(at, thresholds::kDirectRound);
        co_await read_cma(cma_, call, location.region, at, {&call.out, part, peer}, call.scratch,
                          used_cma);
        answer.wants_content = !used_cma;
        answer.is_reading = used_cma && at + part.size < header.bytes;
      }
      post_send(transport_, message, peer, kAnswerTag | header.serial, &answer, sizeof answer,
                true);
      co_await completion(call, message);
    }
  }
  if (!fits) {
    if (header.follows && !envelope.holds_content()) {
      co_await discard(transport_, call, kContentTag | header.serial, peer, header.bytes);
    }
    const DtypeInfo sent = kDtypes[header.dtype];
    call.error = {COMMLIB_MISMATCH,
                  cat("rank ", call.naming->of(peer), call.naming->suffix(), " sent ",
                      header.bytes / sent.size, " elements of ", sent.name, " with tag ", call.tag,
                      ", but out is ", call.out.shape().text(),
                      "\nThe message was dropped, and the communicator can still be used.")};
  } else if (envelope.holds_content()) {
    call.out.write(0, header.bytes, envelope.content);
  } else if (direct) {
    DeviceMessages::Proposal theirs;
    post_receive(transport_, message, peer, kContentTag | header.serial, &theirs, sizeof theirs);
    co_await completion(call, message);
    co_await devices_.carry(call, answer.proposal, theirs);
  } else if (!used_cma) {
    co_await transfer(transport_, call, kContentTag | header.serial, {},
                      {&call.out, {0, header.bytes}, peer}, call.scratch);
  }
}

}  // namespace commlib
