// The handshake with someone in the middle, and the connection manager with clients of all sorts.
#include "control/connection_manager.h"
#include "fuzz.h"

using namespace commlib;
using State = Handshake::State;

namespace {

// TLS authenticates all of a flight but the header of a hello's record, and a few records that it
// skips. This is what is left of one, if it starts with a hello.
std::string_view after_first_header(std::string_view flight, uint64_t step) {
  return flight.substr(step < 2 ? std::min<size_t>(5, flight.size()) : 0);
}

}  // namespace

// Four flights alternate, the caller's first. Both sides must be proven if none is changed, and the
// caller must not be if one is.
const char* fuzz_handshake(Rng& rng) {
  static std::string recorded[4];  // from an earlier round, with the same key and dial
  const bool has_key = !rng.one_in(10);
  JobInfo job, callers_job;
  job.key = {1};
  callers_job.key = {uint8_t(has_key ? 1 : 2)};
  auto [caller_end, to_caller] = socket_pair();
  auto [answerer_end, to_answerer] = socket_pair();
  Handshake caller(std::move(caller_end), callers_job, {7, Purpose::kData, 1, 0});
  Handshake answerer(std::move(answerer_end), job);
  CHECK(caller.advance() == State::kWaiting);

  const uint64_t corrupted = rng.below(5);
  bool is_intact = has_key;
  std::string previous;
  for (uint64_t step = 0; step < 4; ++step) {
    const bool from_caller = step % 2 == 0;
    const std::string sent = take(from_caller ? to_caller : to_answerer);
    std::string passed = sent;
    if (step == corrupted && rng.one_in(3)) {
      passed = rng.one_in(2) ? previous : recorded[rng.below(4)];
    } else if (step == corrupted) {
      rng.damage(passed);
    }
    if (is_intact) recorded[step] = sent;
    previous = sent;
    // What follows a flight is read with the next one, or never.
    const bool is_whole =
        after_first_header(passed, step).starts_with(after_first_header(sent, step));
    is_intact &= is_whole;

    Handshake& reader = from_caller ? answerer : caller;
    const Fd& way = from_caller ? to_answerer : to_caller;
    State state = State::kWaiting;
    for (size_t at = 0, piece; at < passed.size() && state == State::kWaiting; at += piece) {
      piece = 1 + rng.below(200);
      put(way, std::string_view(passed).substr(at, piece), rng.one_in(4) ? &way : nullptr);
      state = reader.advance();
    }
    if (has_key && step < corrupted) {
      CHECK(state == (step < 2 ? State::kWaiting : State::kAuthenticated));
    }
    if (state == State::kFailed || state == State::kCorrupted) return "refused";
    CHECK(state == State::kWaiting || (state == State::kAuthenticated && step >= 2 && is_intact));
    if (step >= 2 && state == State::kWaiting) return "waiting";
    if (step == 2) {
      const Dial& dial = answerer.dial();
      CHECK(dial.channel == 7 && dial.purpose == Purpose::kData && dial.from == 1);
      CHECK(answerer.send_decision(true));
    }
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
  const auto admit = [&](int member, const auto&) {
    CHECK(member > 0 && member < 4);
    ++admitted;
  };
  const auto never = [](int) { CHECK(false); };
  ConnectionManager manager(job, clock, {admit, admit, never, never, [] {}});
  const auto step = [&] {
    std::vector<pollfd> fds;
    manager.add_poll_fds(fds);
    poll(fds.data(), fds.size(), 0);
    manager.handle(fds.data(), fds.size());
  };

  Fd socket = connect_to(address);
  step();
  if (rng.one_in(3)) {
    // It may start as TLS does. It gets at most an alert, and cannot have a long record kept.
    const std::string start = rng.one_in(2) ? "\x16\3\1" + rng.bytes(2) + "\1" : "";
    put(socket, start + rng.bytes(5000), rng.one_in(2) ? &socket : nullptr);
    step();
    bool ended = false;
    CHECK(take(socket, &ended).size() <= 7 && ended && !admitted);
    return "stranger";
  }

  // One that has the key, and asks for anything.
  const auto purpose = static_cast<Purpose>(rng.one_in(2) ? rng.below(3) : rng.number());
  const Dial dial = {rng.number(), purpose, static_cast<int32_t>(rng.number()),
                     rng.one_in(5) ? static_cast<int32_t>(rng.number()) : 0};
  Handshake caller(std::move(socket), job, dial);
  State state = caller.advance();
  for (int i = 0; i < 2 && state == State::kWaiting; ++i) {
    step();
    state = caller.advance();
  }
  const bool is_valid = purpose <= Purpose::kMemory && dial.from > 0 && dial.from < 4 && !dial.to;
  CHECK(state == (is_valid ? State::kAuthenticated : State::kFailed));
  CHECK(admitted == (is_valid && purpose != Purpose::kMemory));
  if (is_valid && purpose == Purpose::kMemory) {
    const bool is_whole = rng.one_in(2);
    const std::string message(is_whole ? 8 : 1 + rng.below(7), '\0');
    put(caller.connection()->socket(), message, &job.listeners[0]);
    step();
    CHECK(static_cast<bool>(manager.take_memory(dial.from, 0)) == is_whole);
  }
  return is_valid ? "proven" : "refused";
}
