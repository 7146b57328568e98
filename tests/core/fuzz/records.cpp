// An encrypted connection with someone in the middle.
#include <openssl/err.h>

#include "fuzz.h"

using namespace commlib;

namespace {

// Changes, drops, repeats or swaps whole records.
void damage_records(Rng& rng, std::string& wire) {
  std::vector<std::string> records;
  for (size_t at = 0; at < wire.size(); at += records.back().size()) {
    records.push_back(wire.substr(at, 5 + (uint8_t(wire[at + 3]) << 8 | uint8_t(wire[at + 4]))));
  }
  std::string& one = records[rng.below(records.size())];
  std::string& other = records[rng.below(records.size())];
  // An empty record, an alert and a change of cipher, which TLS has in clear at other times.
  const std::string_view forged[] = {
      {"\x17\3\3\0\0", 5}, {"\x15\3\3\0\2\1\0", 7}, {"\x14\3\3\0\1\1", 6}};
  switch (rng.below(5)) {
    case 0:
      one.clear();
      break;
    case 1:
      one += std::string(other);
      break;
    case 2:
      std::swap(one, other);
      break;
    case 3:
      one += forged[rng.below(std::size(forged))];
      break;
    default:
      one[rng.below(5)] = static_cast<char>(rng.number());
  }
  wire.clear();
  for (const std::string& record : records) wire += record;
}

}  // namespace

// The receiver gets only a prefix of what was sent. After the sender's padding it has failed if,
// and only if, a byte was changed.
const char* fuzz_records(Rng& rng) {
  auto [sending_end, from_sender] = socket_pair();
  auto [receiving_end, to_receiver] = socket_pair();
  Connection sender(std::move(sending_end), false, {1}, "job", rng.one_in(2));
  Connection receiver(std::move(receiving_end), true, {1}, "job", false);
  const bool is_reversed = rng.one_in(2);
  for (int flight = 0; flight < 2; ++flight) {
    sender.tls().handshake();
    put(to_receiver, take(from_sender));
    receiver.tls().handshake();
    put(from_sender, take(to_receiver));
  }
  CHECK(!sender.tls().handshake() && !receiver.tls().handshake());
  sender.open();
  receiver.open();
  CHECK(sender.is_encrypted() && receiver.is_encrypted());
  Connection& writer = is_reversed ? receiver : sender;
  Connection& reader = is_reversed ? sender : receiver;
  const Fd& from_writer = is_reversed ? to_receiver : from_sender;
  const Fd& to_reader = is_reversed ? from_sender : to_receiver;
  int reports = 0;
  reader.on_corruption([&] { ++reports; });

  const int room = 1 << (12 + rng.below(7));
  setsockopt(writer.socket().get(), SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
  std::string sent, wire;
  for (uint64_t writes = 1 + rng.below(5); writes; --writes) {
    std::string data = rng.bytes(1 + rng.below(rng.one_in(10) ? 40'000 : 300));
    sent += data;
    for (; !data.empty(); wire += take(from_writer)) {
      const size_t split = rng.below(data.size() + 1);
      const iovec pieces[] = {{data.data(), split}, {data.data() + split, data.size() - split}};
      const ssize_t written = writer.write(pieces);
      CHECK(written >= 0);
      data.erase(0, written);
    }
  }
  const std::string intact = wire;
  if (!rng.one_in(5)) rng.one_in(2) ? rng.damage(wire) : damage_records(rng, wire);
  const bool is_changed = wire != intact;
  for (size_t before = ~size_t{0}; std::exchange(before, wire.size()) != wire.size();) {
    writer.pad();
    wire += take(from_writer);
  }

  std::string received;
  for (size_t at = 0, piece; at < wire.size(); at += piece) {
    piece = 1 + rng.below(rng.one_in(2) ? 20 : 30'000);
    put(to_reader, std::string_view(wire).substr(at, piece));
    std::string buffer(1 + rng.below(rng.one_in(2) ? 100 : 20'000), '\0');
    for (ssize_t got; (got = reader.read(buffer.data(), buffer.size())) > 0;) {
      received.append(buffer, 0, got);
    }
    if (reader.is_corrupted()) break;
  }
  CHECK(sent.starts_with(received) && !ERR_peek_error());
  CHECK(reader.is_corrupted() == is_changed && reports == is_changed);
  CHECK(is_changed || received == sent);
  return is_changed ? "corrupted" : "delivered";
}
