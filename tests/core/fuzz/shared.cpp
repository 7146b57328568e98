// What a peer sends over a connection that groups share.
#include <sys/eventfd.h>

#include <algorithm>

#include "control/shared_connection.h"
#include "fuzz.h"

using namespace commlib;

// The sender's frames reach the receiver in pieces of any size, and perhaps damaged.
const char* fuzz_shared(Rng& rng) {
  constexpr uint64_t kStreams = 3, kForgotten = 9;
  const bool faulty = !rng.one_in(4);
  const Fd wakeup = Fd::open([] { return eventfd(0, EFD_NONBLOCK); });
  const Notifier notifier;
  ForgottenChannels none, forgotten;
  forgotten.insert(kForgotten);
  SharedConnection sender(none, wakeup), receiver(forgotten, wakeup);
  auto [sending_end, from_sender] = clear_connection();
  auto [receiving_end, to_receiver] = clear_connection();
  sender.attach(std::move(sending_end));
  receiver.attach(std::move(receiving_end));

  std::map<uint64_t, std::string> sent;
  for (uint64_t channel = 0; channel < kStreams; ++channel) sender.open(channel, notifier);
  sender.open(kForgotten, notifier);
  for (uint64_t frames = rng.below(12); frames; --frames) {
    const uint64_t channel = rng.one_in(5) ? kForgotten : rng.below(kStreams);
    std::string data = rng.bytes(1 + rng.below(40));
    const iovec all = {data.data(), data.size()};
    CHECK(sender.write(channel, {&all, 1}) == data.size());
    sent[channel] += data;
  }
  sender.close(0);
  std::string wire = take(from_sender);
  if (faulty) rng.damage(wire);
  for (std::string_view rest = wire; !rest.empty(); receiver.progress()) {
    const std::string_view piece = rest.substr(0, 1 + rng.below(50));
    put(to_receiver, piece);
    rest.remove_prefix(piece.size());
  }

  bool is_whole = true;
  for (uint64_t channel = 0; channel < kStreams; ++channel) {
    receiver.open(channel, notifier);
    std::string received;
    char piece[16];
    while (const size_t got =
               receiver.read(channel, reinterpret_cast<std::byte*>(piece), sizeof piece)) {
      received.append(piece, got);
    }
    CHECK(received.size() <= wire.size());
    const bool has_ended = receiver.state(channel) == SharedConnection::State::kEnded;
    is_whole &= received == sent[channel] && has_ended == (channel == 0);
  }
  bool refused = false;
  put(from_sender, take(to_receiver, &refused));
  sender.progress();
  is_whole &= sender.state(kForgotten) == SharedConnection::State::kEnded;
  CHECK(faulty || (is_whole && !refused));
  return refused ? "refused" : is_whole ? "delivered" : "changed";
}
