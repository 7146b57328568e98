// Calls in which one allocation fails. Each scenario needs at least two ranks.
#include <cstdlib>
#include <new>
#include <utility>

#include "ranks.h"

namespace {

// This thread's allocation of that number fails. Zero lets all succeed.
thread_local int failing_in = 0;

using Step = std::function<commlib_status(commlib_comm*, Values&, const commlib_options*)>;

// Rank 0 fails at its first allocation in a step, then at its second, and so on, until the step
// needs no more. Whatever succeeds afterwards must have the sum of its own step.
void fail_each_allocation(Rank& self, bool blocking, const Step& step) {
  for (int number = 1, has_failed = true; has_failed; ++number) {
    commlib_comm* comm = nullptr;
    OK(commlib_split(self.comm, 0, 0, &comm, nullptr));
    for (int count = 0; count < 3; ++count) {
      Values x(100, count);
      Request request;
      if (count == 0 && self.rank == 0) failing_in = number;
      commlib_status status =
          step(comm, x, blocking ? nullptr : static_cast<const commlib_options*>(request));
      if (count == 0) has_failed = self.rank == 0 && std::exchange(failing_in, 0) == 0;
      if (status == COMMLIB_OK && !blocking) status = request.wait();
      CHECK(status != COMMLIB_TIMEOUT && status != COMMLIB_MISMATCH);
      CHECK(status != COMMLIB_OK || x == Values(100, count * self.size));
    }
    self.sync();
    commlib_destroy(comm);
    OK(commlib_broadcast(self.comm, Tensor(&has_failed, 1), Tensor(&has_failed, 1), 0, nullptr));
    CHECK(has_failed || blocking || number > 1);
  }
}

const Scenario failed_allocations(
    "failed_allocations",
    [](Rank& self) {
      for (const bool blocking : {false, true}) {
        fail_each_allocation(self, blocking, [](commlib_comm* comm, Values& x, auto options) {
          return commlib_allreduce(comm, Tensor(x), Tensor(x), COMMLIB_SUM, options);
        });
      }
    },
    /*timeout=*/20);

}  // namespace

// The library's calls come here too.
void* operator new(size_t size) {
  if (failing_in && --failing_in == 0) throw std::bad_alloc();
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
