// Usage: scenarios NAME TRANSPORT SIZE [KERNEL]
// With no arguments it lists the kernels. THRESHOLDS and STREAMS go to commlib_config.
#include "ranks.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <thread>

namespace {

auto& scenarios() {
  static std::map<std::string, const Scenario*> all;
  return all;
}

int allgather(void* context, const void* mine, void* all, size_t bytes) {
  Rank& self = *static_cast<Rank*>(context);
  if (self.rank == 0) self.mailbox.resize(self.size * bytes);
  self.sync();
  std::memcpy(self.mailbox.data() + self.rank * bytes, mine, bytes);
  self.sync();
  std::memcpy(all, self.mailbox.data(), self.size * bytes);
  self.sync();
  return 0;
}

void run(const Scenario& scenario, Rank& self, const std::string& transport, const char* kernel) {
  const bool mixed = transport == "mixed";
  const char* streams = std::getenv("STREAMS");
  const commlib_config config = {
      .struct_size = sizeof config,
      .rank = self.rank,
      .size = self.size,
      .allgather = allgather,
      .interrupted = [](void* context) -> int { return static_cast<Rank*>(context)->interrupted; },
      .context = &self,
      .transport = mixed ? "auto" : transport.c_str(),
      .kernel = kernel,
      .address = "127.0.0.1",
      .host_id = mixed && self.rank % 3 == 1 ? "far" : "near",
      .timeout = scenario.timeout,
      .streams = streams ? std::atoi(streams) : 0,
      .thresholds = std::getenv("THRESHOLDS"),
  };
  OK(commlib_create(&config, &self.comm));
  CHECK(commlib_rank(self.comm) == self.rank && commlib_size(self.comm) == self.size);
  scenario.body(self);
  commlib_destroy(self.comm);
}

}  // namespace

Scenario::Scenario(const char* name, void (*body)(Rank&), double timeout)
    : body(body), timeout(timeout) {
  scenarios()[name] = this;
}

void check(bool holds, const char* text, const char* file, int line) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, text);
  std::_Exit(1);
}

void expect(commlib_status wanted, commlib_status status, const char* text, const char* file,
            int line) {
  if (status != wanted) {
    const char* message = status == COMMLIB_OK ? "" : commlib_last_error()->message;
    std::fprintf(stderr, "status %d, not %d: %s\n", status, wanted, message);
  }
  check(status == wanted, text, file, line);
}

Values input(int rank, int64_t count) {
  Values values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = (rank + 1) * (i % 10007 + 1);
  return values;
}

Values total(int size, int64_t count) { return input(size * (size + 1) / 2 - 1, count); }

Values share(const Values& whole, int rank, int size) {
  const int64_t count = std::ssize(whole);
  const auto start = [&](int64_t r) { return r * (count / size) + std::min(r, count % size); };
  return {whole.begin() + start(rank), whole.begin() + start(rank + 1)};
}

void check_works(commlib_comm* comm) {
  Values x = input(commlib_rank(comm), 100);
  OK(commlib_allreduce(comm, Tensor(x), Tensor(x), COMMLIB_SUM, nullptr));
  CHECK(x == total(commlib_size(comm), 100));
}

bool last_error_says(const char* text) { return std::strstr(commlib_last_error()->message, text); }

bool last_error_blames(int rank) {
  return commlib_last_error()->rank_count == 1 && commlib_last_error()->ranks[0] == rank;
}

int main(int argc, char** argv) {
  if (argc == 1) {
    for (const char* const* name = commlib_kernels(); *name; ++name) std::puts(*name);
    return 0;
  }
  CHECK(argc >= 4 && scenarios().contains(argv[1]));
  const int size = std::atoi(argv[3]);
  std::barrier barrier(size);
  std::vector<char> mailbox;
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      Rank self = {rank, size, nullptr, barrier, mailbox};
      run(*scenarios().at(argv[1]), self, argv[2], argv[4]);
    });
  }
  for (std::thread& thread : threads) thread.join();
  std::puts("passed");
}
