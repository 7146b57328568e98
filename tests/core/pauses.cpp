// Rank 0's thread is descheduled just before it reads the clock, and rank 1's message comes in
// meanwhile. Each scenario needs two ranks.
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <ctime>
#include <thread>

#include "ranks.h"

namespace {

using namespace std::chrono_literals;

// This thread is descheduled at the reading of that number, of those that it makes from `from` on.
struct Trap {
  int readings = 0;
  std::chrono::nanoseconds from{};
  Rank* self = nullptr;
};
thread_local Trap trap;

void deschedule(Rank& self) {
  self.sync();
  self.sync();
  std::this_thread::sleep_for(350ms);
}

// A wait reads the clock in a few places, and each is tried.
void pause_at_each_reading(Rank& self, std::chrono::milliseconds after, bool sender_closes,
                           double limit) {
  for (int reading = 1; reading <= 3; ++reading) {
    commlib_comm* pair = nullptr;
    OK(commlib_split(self.comm, 0, 0, &pair, nullptr));
    Values x = input(self.rank, 10);
    if (self.rank == 0) {
      Request request;
      OK(commlib_recv(pair, Tensor(x), 1, 0, request));
      trap = {reading, std::chrono::steady_clock::now().time_since_epoch() + after, &self};
      OK(request.wait(limit));
      CHECK(x == input(1, 10));
    } else {
      self.sync();
      OK(commlib_send(pair, Tensor(x), 0, 0, nullptr));
      self.sync();
      if (sender_closes) commlib_close(pair);
    }
    self.sync();
    commlib_destroy(pair);
  }
}

const Scenario sender_closes("sender_closes",
                             [](Rank& self) { pause_at_each_reading(self, 20ms, true, -1); });

const Scenario own_limit("own_limit",
                         [](Rank& self) { pause_at_each_reading(self, 20ms, false, 0.35); });

const Scenario timeout(
    "timeout", [](Rank& self) { pause_at_each_reading(self, 1700ms, false, -1); }, /*timeout=*/2);

}  // namespace

// The C++ library's calls come here too.
extern "C" int clock_gettime(clockid_t clock, timespec* time) noexcept {
  const auto read = [&] { return static_cast<int>(syscall(SYS_clock_gettime, clock, time)); };
  if (read() != 0) return -1;
  const auto moment = std::chrono::seconds(time->tv_sec) + std::chrono::nanoseconds(time->tv_nsec);
  if (!trap.readings || clock != CLOCK_MONOTONIC || moment < trap.from || --trap.readings) return 0;
  deschedule(*trap.self);
  return read();
}
