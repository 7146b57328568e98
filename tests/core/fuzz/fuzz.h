// Seeded fuzzing of the core's parsers. Each round starts from a correct conversation and damages
// it, since random bytes alone would never get past the first check.
#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <random>
#include <string>
#include <utility>

#include "base/fd.h"
#include "control/connection.h"

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
void check(bool holds, const char* text, const char* file, int line);

class Rng {
 public:
  explicit Rng(uint64_t seed) : random_(seed) {}

  uint64_t below(uint64_t limit) { return random_() % limit; }
  bool one_in(uint64_t count) { return !below(count); }
  // Often at the edge of a type.
  uint64_t number();
  std::string bytes(size_t count);
  // Changes, drops, repeats or inserts something.
  void damage(std::string& bytes);

 private:
  std::mt19937_64 random_;
};

// Each plays one round, and says how it ended, so that the caller can see that all ways are taken.
const char* fuzz_handshake(Rng& rng);
const char* fuzz_connection_manager(Rng& rng);
const char* fuzz_records(Rng& rng);
const char* fuzz_control(Rng& rng);
const char* fuzz_data(Rng& rng);
const char* fuzz_shared(Rng& rng);

std::pair<commlib::Fd, commlib::Fd> socket_pair();
// An open connection that goes on in clear, and the other end of its socket.
std::pair<commlib::ConnectionPtr, commlib::Fd> clear_connection();
void put(const commlib::Fd& socket, std::string_view bytes,
         const commlib::Fd* attachment = nullptr);
// All that has come. `ended` tells whether the stream has.
std::string take(const commlib::Fd& socket, bool* ended = nullptr);
