// What a peer sends over a data connection.
#include <algorithm>
#include <vector>

#include "base/error.h"
#include "fuzz.h"
#include "transport/channel.h"

using namespace commlib;

namespace {

// Moves a few bytes at a time, and damages what it writes if told to.
class Wire final : public Link {
 public:
  Wire(Rng& rng, std::string& in, std::string& out, bool faulty)
      : dice_(rng), in_(in), out_(out), faulty_(faulty) {}

  size_t write(std::span<const iovec> pieces) override {
    std::string bytes;
    for (const iovec& piece : pieces) {
      if (piece.iov_len) bytes.append(static_cast<const char*>(piece.iov_base), piece.iov_len);
    }
    const size_t taken = std::min<size_t>(bytes.size(), dice_.below(400));
    // Near the start, where a header is.
    std::string head = bytes.substr(0, std::min<size_t>(taken, 32));
    const size_t kept = head.size();
    if (faulty_ && dice_.one_in(12)) dice_.damage(head);
    out_ += head + bytes.substr(kept, taken - kept);
    return taken;
  }

  size_t read(std::byte* to, size_t size) override {
    size = std::min({size, in_.size(), size_t{dice_.below(400)}});
    in_.copy(reinterpret_cast<char*>(to), size);
    in_.erase(0, size);
    return size;
  }

 private:
  Rng& dice_;
  std::string &in_, &out_;
  bool faulty_;
};

// Each buffer is on the heap and has no spare byte, so that a sanitizer sees any overrun.
struct Message {
  std::vector<std::byte> sent, received;
  Transfer sending = {}, receiving = {};
  size_t from = 0;
};

constexpr size_t kWindow = 512;

// A peer that ignores its credit, with messages that each fit the window.
const char* flood(Rng& rng) {
  std::string ways[2];
  Channel greedy(std::make_unique<Wire>(rng, ways[0], ways[1], false), 1000 * kWindow);
  Channel modest(std::make_unique<Wire>(rng, ways[1], ways[0], false), kWindow);
  std::vector<std::byte> data(rng.below(kWindow / 2));
  std::vector<Transfer> unasked(20, {.data = data.data(), .size = data.size()});
  Transfer other = {.tag = 1};
  modest.receive(other);
  bool refused = false;
  try {
    for (Transfer& transfer : unasked) greedy.send(transfer);
    for (int step = 0; step < 1000; ++step) greedy.progress(), modest.progress();
  } catch (const Error&) {
    refused = true;
  }
  CHECK(refused);
  return "refused";
}

}  // namespace

const char* fuzz_data(Rng& rng) {
  if (rng.one_in(50)) return flood(rng);
  const bool faulty = !rng.one_in(5);
  std::string ways[2];
  Channel ends[] = {{std::make_unique<Wire>(rng, ways[0], ways[1], faulty), kWindow},
                    {std::make_unique<Wire>(rng, ways[1], ways[0], faulty), kWindow}};
  std::vector<Message> messages(1 + rng.below(12));
  for (Message& message : messages) {
    for (const char byte : rng.bytes(rng.below(rng.one_in(3) ? 2 * kWindow : 60))) {
      message.sent.push_back(static_cast<std::byte>(byte));
    }
    message.sent.shrink_to_fit();
    message.received = std::vector<std::byte>(message.sent.size() + rng.below(2));
    message.from = rng.below(2);
    message.sending = {
        .tag = rng.below(3), .data = message.sent.data(), .size = message.sent.size()};
    message.sending.expected = rng.one_in(4);
    message.receiving = {.tag = message.sending.tag,
                         .data = message.received.data(),
                         .size = message.received.size()};
  }

  const auto is_done = [](const Message& each) { return each.sending.done && each.receiving.done; };
  try {
    auto to_send = messages.begin(), to_receive = messages.begin();
    for (int step = 0; step < 1000 && !std::ranges::all_of(messages, is_done); ++step) {
      if (to_send != messages.end() && rng.one_in(2)) {
        ends[to_send->from].send(to_send->sending);
        ++to_send;
      }
      if (to_receive != messages.end() && rng.one_in(3)) {
        ends[1 - to_receive->from].receive(to_receive->receiving);
        ++to_receive;
      }
      ends[rng.below(2)].progress();
    }
  } catch (const Error& error) {
    CHECK(faulty && error.status == COMMLIB_FAILED);
    return "refused";
  }
  for (const Message& message : messages) {
    CHECK(message.receiving.size <= message.received.size());
    if (faulty) continue;
    CHECK(is_done(message) && message.receiving.size == message.sent.size());
    CHECK(std::ranges::equal(message.sent, std::span(message.received).first(message.sent.size())));
  }
  return std::ranges::all_of(messages, is_done) ? "delivered" : "waiting";
}
