// Calls that fail. Each scenario needs at least two ranks.
#include <chrono>
#include <thread>

#include "ranks.h"

namespace {

commlib_status sum_in_place(Rank& self, Values& x, const commlib_options* options = nullptr) {
  return commlib_allreduce(self.comm, Tensor(x), Tensor(x), COMMLIB_SUM, options);
}

const Scenario mismatch("mismatch", [](Rank& self) {
  for (const int64_t count : {1, 1000, 300'000}) {
    Values x = input(self.rank, self.rank == 1 ? 2 : count);
    EXPECT(COMMLIB_MISMATCH, sum_in_place(self, x));
    CHECK(last_error_says("int32[2]"));
    Request request;
    OK(sum_in_place(self, x, request));
    EXPECT(COMMLIB_MISMATCH, request.wait());
    CHECK(x == input(self.rank, std::ssize(x)));
    check_works(self.comm);

    if (self.rank == 0) OK(commlib_send(self.comm, Tensor(x), 1, 0, nullptr));
    if (self.rank == 1) EXPECT(COMMLIB_MISMATCH, commlib_recv(self.comm, Tensor(x), 0, 0, nullptr));
  }
  for (const int wait : {0, 1}) {
    if (self.rank == 0) {
      EXPECT(COMMLIB_BAD_VALUE, commlib_reject(self.comm, "a reason of mine", wait));
    } else {
      EXPECT(COMMLIB_MISMATCH, commlib_barrier(self.comm, nullptr));
      CHECK(last_error_says("a reason of mine"));
    }
  }
  check_works(self.comm);
});

const Scenario other_versions("other_versions", [](Rank& self) {
  Values x = input(self.rank, 4);
  struct {
    commlib_options known = {.struct_size = sizeof(commlib_options) + 8};
    int64_t added_later = 0;
  } newer;
  OK(sum_in_place(self, x, &newer.known));
  CHECK(x == total(self.size, 4));
  const commlib_options older = {.struct_size = sizeof(size_t), .reserved = 1};
  OK(commlib_barrier(self.comm, &older));

  const commlib_status refused = self.rank == 0 ? COMMLIB_BAD_VALUE : COMMLIB_MISMATCH;
  newer.added_later = self.rank == 0;
  EXPECT(refused, sum_in_place(self, x, &newer.known));
  Tensor flagged(x);
  flagged->flags = self.rank == 0 ? uint64_t{1} << 40 : 0;
  EXPECT(refused, commlib_allreduce(self.comm, flagged, flagged, COMMLIB_SUM, nullptr));
  check_works(self.comm);
});

const Scenario bad_arguments("bad_arguments", [](Rank& self) {
  Values x = input(self.rank, 4);
  const int64_t negative[] = {-1}, huge[] = {int64_t{1} << 40, int64_t{1} << 40};
  const int64_t four[] = {4};
  const auto refused = [&](commlib_status status, const commlib_tensor* in,
                           const commlib_tensor* out, int op = COMMLIB_SUM) {
    if (self.rank == 0) {
      EXPECT(status, commlib_allreduce(self.comm, in, out, op, nullptr));
    } else {
      EXPECT(COMMLIB_MISMATCH, sum_in_place(self, x));
    }
  };
  const std::pair<commlib_status, commlib_tensor> tensors[] = {
      {COMMLIB_BAD_TYPE, {x.data(), 99, 1, four}},
      {COMMLIB_BAD_TYPE, {x.data(), -1, 1, four}},
      {COMMLIB_BAD_TYPE, {x.data(), COMMLIB_INT32, 1, four, nullptr, /*device_type=*/2}},
      {COMMLIB_BAD_VALUE, {nullptr, COMMLIB_INT32, 1, four}},
      {COMMLIB_BAD_VALUE, {x.data(), COMMLIB_INT32, 1, nullptr}},
      {COMMLIB_BAD_VALUE, {x.data(), COMMLIB_INT32, -1, four}},
      {COMMLIB_BAD_VALUE, {x.data(), COMMLIB_INT32, COMMLIB_MAX_DIMS + 1, four}},
      {COMMLIB_BAD_VALUE, {x.data(), COMMLIB_INT32, 1, negative}},
      {COMMLIB_BAD_VALUE, {x.data(), COMMLIB_INT32, 2, huge}},
  };
  for (const auto& [status, tensor] : tensors) {
    refused(status, &tensor, Tensor(x));
    refused(status, Tensor(x), &tensor);
  }
  refused(COMMLIB_BAD_TYPE, nullptr, Tensor(x));
  refused(COMMLIB_BAD_VALUE, Tensor(x), nullptr);
  refused(COMMLIB_BAD_VALUE, Tensor(x), Tensor(x.data(), 3));
  refused(COMMLIB_BAD_VALUE, Tensor(x), Tensor(x), 99);
  refused(COMMLIB_BAD_VALUE, Tensor(x), Tensor(x), -1);
  EXPECT(COMMLIB_BAD_VALUE, commlib_send(self.comm, Tensor(x), self.size, 0, nullptr));
  EXPECT(COMMLIB_BAD_VALUE, commlib_recv(self.comm, Tensor(x), 0, -1, nullptr));
  CHECK(x == input(self.rank, 4));
  check_works(self.comm);
});

const Scenario bad_config("bad_config", [](Rank&) {
  constexpr size_t kSize = sizeof(commlib_config);
  const commlib_config configs[] = {
      {.struct_size = 0, .size = 1},
      {.struct_size = kSize, .size = 0},
      {.struct_size = kSize, .rank = 1, .size = 1},
      {.struct_size = kSize, .rank = -1, .size = 1},
      {.struct_size = kSize, .size = 2},
      {.struct_size = kSize, .size = 1, .kernel = "abacus"},
      {.struct_size = kSize, .size = 1, .timeout = -1},
  };
  commlib_comm* comm = nullptr;
  for (const commlib_config& config : configs) {
    EXPECT(COMMLIB_BAD_VALUE, commlib_create(&config, &comm));
  }
  const commlib_config unreachable = {
      .struct_size = kSize, .size = 2, .allgather = [](auto...) { return 1; }};
  EXPECT(COMMLIB_FAILED, commlib_create(&unreachable, &comm));
  CHECK(comm == nullptr);
});

const Scenario no_memory("no_memory", [](Rank& self) {
  // More than goes with the agreement, after which the others would need nothing of rank 0.
  Values x = input(self.rank, 400'000), out(x.size() * self.size);
  if (self.rank == 0) {
    const commlib_options options = {.struct_size = sizeof options,
                                     .allocate = [](auto...) -> void* { return nullptr; }};
    EXPECT(COMMLIB_NO_MEMORY, commlib_allgather(self.comm, Tensor(x), nullptr, &options));
  } else {
    CHECK(commlib_allgather(self.comm, Tensor(x), Tensor(out), nullptr) != COMMLIB_OK);
  }
  self.sync();
});

const Scenario departure("departure", [](Rank& self) {
  check_works(self.comm);
  self.sync();
  if (self.rank == 1) return;
  Values x = input(self.rank, 300'000);
  EXPECT(COMMLIB_PEER_LOST, sum_in_place(self, x));
  CHECK(last_error_blames(1));
  EXPECT(COMMLIB_PEER_LOST, commlib_barrier(self.comm, nullptr));
});

// Each buffer is freed as its call returns, so any later use of it is caught.
const Scenario shrink("shrink", [](Rank& self) {
  if (self.rank == 0) return OK(commlib_close(self.comm));
  EXPECT(COMMLIB_PEER_LOST, commlib_barrier(self.comm, nullptr));
  CHECK(!commlib_last_error()->excluded);
  commlib_comm* survivors = nullptr;
  OK(commlib_shrink(self.comm, &survivors, nullptr));
  commlib_destroy(self.comm);
  self.comm = survivors;
  CHECK(commlib_size(survivors) == self.size - 1);
  CHECK(commlib_members(survivors)[commlib_rank(survivors)] == self.rank);
  check_works(survivors);
});

const Scenario close_in_mid_call("close_in_mid_call", [](Rank& self) {
  std::thread closer([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    if (self.rank == 0) commlib_close(self.comm);
  });
  commlib_status status = COMMLIB_OK;
  for (int step = 0; step < 100'000 && status == COMMLIB_OK; ++step) {
    Values x = input(self.rank, 300'000);
    Request request;
    status =
        sum_in_place(self, x, step % 2 ? static_cast<const commlib_options*>(request) : nullptr);
    if (step % 2 && status == COMMLIB_OK) status = request.wait();
    CHECK(status != COMMLIB_OK || x == total(self.size, 300'000));
  }
  EXPECT(self.rank ? COMMLIB_PEER_LOST : COMMLIB_FAILED, status);
  CHECK(self.rank == 0 || last_error_blames(0));
  CHECK(self.rank == 0 || std::string(commlib_last_error()->reason).starts_with("rank 0 "));
  closer.join();
});

const Scenario close_with_requests("close_with_requests", [](Rank& self) {
  self.sync();
  if (self.rank == 0) {
    Values x(300'000);
    Request barrier, receiving, sending;
    OK(commlib_barrier(self.comm, barrier));
    OK(commlib_recv(self.comm, Tensor(x.data(), 1), 1, 0, receiving));
    OK(commlib_send(self.comm, Tensor(&x[1], std::ssize(x) - 1), 1, 0, sending));
    std::thread also(commlib_close, self.comm);
    commlib_close(self.comm);
    also.join();
    for (Request* request : {&barrier, &receiving, &sending}) {
      CHECK(request->done());
      EXPECT(COMMLIB_FAILED, request->wait());
      CHECK(last_error_says("closed"));
    }
  }
  self.sync();
});

const Scenario timeout(
    "timeout",
    [](Rank& self) {
      self.sync();
      if (self.rank != 1) {
        EXPECT(COMMLIB_TIMEOUT, commlib_barrier(self.comm, nullptr));
        CHECK(last_error_blames(1));
      }
      self.sync();
      if (self.rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(200));
      CHECK(commlib_barrier(self.comm, nullptr) != COMMLIB_OK);
    },
    /*timeout=*/1);

const Scenario interrupt("interrupt", [](Rank& self) {
  self.sync();
  self.interrupted = self.rank == 0;
  if (self.rank == 0) {
    EXPECT(COMMLIB_INTERRUPTED, commlib_barrier(self.comm, nullptr));
  } else if (self.rank != 1) {
    CHECK(commlib_barrier(self.comm, nullptr) != COMMLIB_OK);
    CHECK(last_error_says("interrupt"));
  }
  self.sync();
});

}  // namespace
