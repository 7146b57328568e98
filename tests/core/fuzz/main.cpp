// Usage: fuzz TARGET FIRST_SEED ROUNDS
// Prints how many rounds ended in each way.
#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "control/socket.h"
#include "fuzz.h"

using namespace commlib;

namespace {

uint64_t seed = 0;

auto open_files() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

void name_seed() { std::fprintf(stderr, "in the round with seed %lu\n", seed); }

}  // namespace

// AddressSanitizer calls this, if it is there.
extern "C" void __asan_on_error() { name_seed(); }

void check(bool holds, const char* text, const char* file, int line) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, text);
  name_seed();
  std::_Exit(1);
}

uint64_t Rng::number() {
  if (one_in(3)) return below(8);
  if (one_in(4)) return random_();
  return (one_in(8) ? 0 : uint64_t{1} << below(64)) + below(3) - 1;
}

std::string Rng::bytes(size_t count) {
  std::string bytes(count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random_());
  return bytes;
}

void Rng::damage(std::string& text) {
  if (text.size() < 8) return void(text += bytes(1 + below(40)));
  const size_t at = below(text.size() - 7), length = 1 + below(text.size() - at);
  const uint64_t value = number();
  switch (below(8)) {
    case 0:
      return void(text.erase(at, length));
    case 1:
      return void(text.insert(at & ~7, text.substr(at & ~7, length)));
    case 2:
      return void(text.insert(at, bytes(1 + below(40))));
    case 3:
    case 4:
      return void(text[below(text.size())] ^= static_cast<char>(1 << below(8)));
    case 5:
      return void(std::memcpy(&text[at & ~3], &value, 4));
    default:
      return void(std::memcpy(&text[at & ~7], &value, 8));
  }
}

std::pair<Fd, Fd> socket_pair() {
  int ends[2];
  CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
  return {Fd::open([&] { return ends[0]; }), Fd::open([&] { return ends[1]; })};
}

std::pair<ConnectionPtr, Fd> clear_connection() {
  auto [near, far] = socket_pair();
  const auto connection = std::make_shared<Connection>(std::move(near), true, Digest{}, "a", true);
  TlsSession peer(far.get(), false, Digest{}, "a", true);
  CHECK(peer.handshake() && connection->tls().handshake());
  CHECK(!peer.handshake() && !connection->tls().handshake());
  connection->open();
  return {connection, std::move(far)};
}

void put(const Fd& socket, std::string_view bytes, const Fd* attachment) {
  const iovec all = {const_cast<char*>(bytes.data()), bytes.size()};
  if (!bytes.empty()) send_some(socket, {&all, 1}, attachment);
}

std::string take(const Fd& socket, bool* ended) {
  std::string bytes;
  char piece[4096];
  ssize_t got;
  while ((got = receive_some(socket, piece, sizeof piece)) > 0) bytes.append(piece, got);
  if (ended) *ended = got == kStreamEnded;
  return bytes;
}

int main(int argc, char** argv) {
  const std::map<std::string, const char* (*)(Rng&)> targets = {
      {"handshake", fuzz_handshake}, {"connection_manager", fuzz_connection_manager},
      {"records", fuzz_records},     {"control", fuzz_control},
      {"data", fuzz_data},           {"shared", fuzz_shared}};
  CHECK(argc == 4 && targets.contains(argv[1]));
  const uint64_t first = std::strtoull(argv[2], nullptr, 10);
  const uint64_t end = first + std::strtoull(argv[3], nullptr, 10);
  const auto files = open_files();
  std::map<std::string, uint64_t> endings;
  for (seed = first; seed < end; ++seed) {
    Rng rng(seed);
    ++endings[targets.at(argv[1])(rng)];
  }
  CHECK(open_files() == files);
  for (const auto& [ending, count] : endings) std::printf("%s %lu\n", ending.c_str(), count);
}
