// The handshake with someone in the middle, and the connection manager with clients of all sorts.
#include "control/connection_manager.h"
#include "fuzz.h"

using namespace commlib;
using State = Handshake::State;

// Each side must be proven if, and only if, all that it has read is what the other sent.
const char* fuzz_handshake(Rng& rng) {
  static std::string recorded[4];  // from an earlier round, with the same key and dial
  const Digest key = {1}, other_key = {2};
  const bool has_key = !rng.one_in(10);
  auto [caller_end, to_caller] = socket_pair();
  auto [answerer_end, to_answerer] = socket_pair();
  Handshake caller(std::move(caller_end), has_key ? key : other_key, {7, Purpose::kData, 1, 0}, {});
  Handshake answerer(std::move(answerer_end), key, 0);
  CHECK(caller.advance() == State::kWaiting);

  const uint64_t corrupted = rng.below(5);
  std::string previous;
  for (uint64_t step = 0; step < 4; ++step) {
    const bool from_caller = step % 2 == 0;
    const std::string sent = take(from_caller ? to_caller : to_answerer);
    CHECK(sent.size() == 80);
    std::string passed = sent;
    if (step == corrupted && rng.one_in(3)) {
      // A first message can be replayed, and earns only a challenge that the caller cannot answer.
      passed = rng.one_in(2) ? previous : recorded[1 + rng.below(3)];
    } else if (step == corrupted) {
      rng.damage(passed);
    }
    passed.resize(std::min(passed.size(), sent.size()));
    if (has_key) recorded[step] = previous = sent;

    Handshake& reader = from_caller ? answerer : caller;
    const Fd& way = from_caller ? to_answerer : to_caller;
    State state = State::kWaiting;
    for (size_t at = 0, piece; at < passed.size(); at += piece) {
      CHECK(state == State::kWaiting);
      piece = 1 + rng.below(100);
      put(way, std::string_view(passed).substr(at, piece), rng.one_in(4) ? &way : nullptr);
      state = reader.advance();
    }
    if (passed.size() < sent.size()) {
      CHECK(state == State::kWaiting && take(way).empty());
      return "waiting";
    }
    if (passed != sent || !has_key) {
      CHECK(state == State::kFailed && take(way).empty());
      return "refused";
    }
    CHECK(state == (step < 2 ? State::kWaiting : State::kAuthenticated));
    if (step == 2) CHECK(answerer.send_decision(true));
  }
  return "proven";
}

const char* fuzz_connection_manager(Rng& rng) {
  JobInfo job;
  job.members.resize(4);
  Address address = Address::local();
  job.listeners.push_back(listen_at(address));
  LivenessClock clock(60);
  int admitted = 0;
  const auto admit = [&](int member, const Fd&) {
    CHECK(member > 0 && member < 4);
    ++admitted;
  };
  ConnectionManager manager(job, clock, {admit, admit, [](int) { CHECK(false); }, [] {}});
  const auto step = [&] {
    std::vector<pollfd> fds;
    manager.add_poll_fds(fds);
    poll(fds.data(), fds.size(), 0);
    manager.handle(fds.data(), fds.size());
  };

  Fd socket = connect_to(address);
  step();
  if (rng.one_in(3)) {
    put(socket, rng.bytes(80 + rng.below(200)), rng.one_in(2) ? &socket : nullptr);
    step();
    bool ended = false;
    CHECK(take(socket, &ended).empty() && ended && !admitted);
    return "stranger";
  }

  // One that has the key, and asks for anything.
  const auto purpose = static_cast<Purpose>(rng.one_in(2) ? rng.below(2) : rng.number());
  const Dial dial = {rng.number(), purpose, static_cast<int32_t>(rng.number()),
                     rng.one_in(5) ? static_cast<int32_t>(rng.number()) : 0};
  Handshake caller(std::move(socket), job.key, dial, socket_pair().first);
  State state = caller.advance();
  for (int i = 0; i < 2 && state == State::kWaiting; ++i) {
    step();
    state = caller.advance();
  }
  const bool is_valid = purpose <= Purpose::kMemory && dial.from > 0 && dial.from < 4 && !dial.to;
  CHECK(state == (is_valid ? State::kAuthenticated : State::kFailed));
  CHECK(admitted == (is_valid && purpose != Purpose::kMemory));
  return is_valid ? "proven" : "refused";
}
