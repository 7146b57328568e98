// The two ends copy in rounds, and tell each other after each one. So neither times out, and the
// last round tells each that its tensor is its own again.
#include "collectives/mapped_messages.h"

#include "collectives/device_backend.h"
#include "collectives/messages.h"
#include "collectives/thresholds.h"

namespace commlib {
namespace {

using thresholds::kMappedRound, thresholds::kMappedPiece;

Part between(size_t begin, size_t end) { return {begin, end - begin}; }

Part head_of(const MappedMessages::Division& division) { return {0, division.pushed.offset}; }

Part tail_of(const MappedMessages::Division& division, size_t bytes) {
  return between(division.pulled.offset + division.pulled.size, bytes);
}

size_t longest_of(const MappedMessages::Division& division) {
  return std::max(division.pushed.size, division.pulled.size);
}

}  // namespace

// An expected send leaves at once, and does not wait for an answer.
bool MappedMessages::serves(const Call& call, size_t bytes) const {
  return bytes >= thresholds::kMapped && !call.device && !call.options.is_expected &&
         access_.is_peer(call.root);
}

MappedMessages::Division MappedMessages::divide(const Call& call, const Offer& input,
                                                Receipt& receipt) {
  if (input) receipt.input = access_.map(call.root, input);
  const bool can_push = receipt.output.begin(call.out);
  const Offer& output = receipt.output.offer();
  const Range read = input.body, written = output.body;
  if (!receipt.input.entry) {
    if (!can_push) return {};
    return {output, between(written.begin, written.end), {written.end, 0}};
  }
  // On a line of the output, so that the two do not write to one.
  const size_t middle = written.begin + round_down(written.size() / 2, 64);
  if (can_push && read.contains({middle, middle})) {
    return {output, between(written.begin, middle), between(middle, read.end)};
  }
  return {{}, {read.begin, 0}, between(read.begin, read.end)};
}

Task MappedMessages::send(Call& call, uint64_t serial, Division division) {
  co_await DeviceBackend::ready(call);
  const int peer = call.root;
  const uint64_t tag = kContentTag | serial;
  for (const Part edge : {head_of(division), tail_of(division, call.in.bytes())}) {
    co_await transfer(transport_, call, tag, {&call.in, edge, peer}, {}, call.scratch);
  }
  const auto output = division.output ? access_.map(peer, division.output) : PeerAccess::Mapped{};
  const bool can_push = output.entry != nullptr;
  const Copy how = copy_for(call.in.bytes(), Copy::kPush);
  std::byte* const packed = call.in.dense() ? nullptr : call.scratch.reserve(kMappedPiece);
  Transfer report;
  for (size_t at = 0; at < longest_of(division); at += kMappedRound) {
    const Part round = division.pushed.piece(at, kMappedRound);
    for (size_t done = 0; done < round.size && can_push; done += kMappedPiece) {
      const Part piece = round.piece(done, kMappedPiece);
      const std::byte* source = call.in.source(piece.offset, piece.size, packed);
      access_.write_to({&peer, 1},
                       [&] { kernels_.copy(output.data + piece.offset, source, piece.size, how); });
      co_await call.fiber.until([] { return true; });
    }
    post_send(transport_, report, peer, kReportTag | serial, &can_push, sizeof can_push, false);
    co_await completion(call, report);
    post_receive(transport_, report, peer, kAnswerTag | serial, nullptr, 0);
    co_await completion(call, report);
  }
  if (can_push) {
    PeerAccess::count(division.pushed.size);
  } else {
    co_await transfer(transport_, call, tag, {&call.in, division.pushed, peer}, {}, call.scratch);
  }
}

Task MappedMessages::receive(Call& call, uint64_t serial, Division division, Receipt& receipt) {
  const int peer = call.root;
  const uint64_t tag = kContentTag | serial;
  const Copy how = copy_for(call.out.bytes(), Copy::kTake);
  bool was_pushed = false;
  Transfer answer, report;
  for (size_t at = 0; at < longest_of(division); at += kMappedRound) {
    const Part round = division.pulled.piece(at, kMappedRound);
    for (size_t done = 0; done < round.size; done += kMappedPiece) {
      const Part piece = round.piece(done, kMappedPiece);
      access_.write_to({&peer, 1}, [&] {
        write_part(kernels_, call.out, piece, receipt.input.data + piece.offset, how);
      });
      // If the sender's call has failed, only the error that follows ends this wait.
      co_await call.fiber.until([&] { return access_.is_valid({&peer, 1}); });
    }
    post_send(transport_, answer, peer, kAnswerTag | serial, nullptr, 0, false);
    for (const Part edge : {head_of(division), tail_of(division, call.out.bytes())}) {
      if (!at) co_await transfer(transport_, call, tag, {}, {&call.out, edge, peer}, call.scratch);
    }
    post_receive(transport_, report, peer, kReportTag | serial, &was_pushed, sizeof was_pushed);
    co_await completion(call, report);
    co_await completion(call, answer);
  }
  PeerAccess::count(division.pulled.size);
  if (was_pushed) co_return;
  co_await transfer(transport_, call, tag, {}, {&call.out, division.pushed, peer}, call.scratch);
}

}  // namespace commlib
