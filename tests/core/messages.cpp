// Matching, probes, and waiting for and cancelling requests.
#include <cstring>
#include <thread>

#include "ranks.h"

namespace {

constexpr int64_t kMessageCounts[] = {0, 13, 5000, 300'007};

commlib_options allocating_into(Values& values) {
  commlib_options options = {.struct_size = sizeof options, .allocate_context = &values};
  options.allocate = [](void* context, const commlib_tensor*, size_t bytes, uint32_t) {
    Values& to = *static_cast<Values*>(context);
    to.reserve(1);
    to.assign(bytes / 4, -1);
    return static_cast<void*>(to.data());
  };
  return options;
}

const Scenario probes("probes", [](Rank& self) {
  for (int tag = 0; const int64_t count : kMessageCounts) {
    Values x = input(self.rank, count), received;
    Request sending;
    OK(commlib_send(self.comm, Tensor(x), self.next(), ++tag, sending));
    commlib_message found;
    OK(commlib_probe(self.comm, COMMLIB_ANY, COMMLIB_ANY, -1, &found, nullptr));
    CHECK(found.src == self.previous() && found.tag == tag && found.dtype == COMMLIB_INT32);
    CHECK(found.ndim == 1 && found.shape[0] == count);

    int32_t source = -1, its_tag = -1;
    commlib_options options = allocating_into(received);
    options.source = &source;
    options.received_tag = &its_tag;
    OK(commlib_recv(self.comm, nullptr, COMMLIB_ANY, COMMLIB_ANY, &options));
    CHECK(source == found.src && its_tag == tag && received == input(source, count));
    OK(sending.wait());
    for (const double timeout : {0.0, 0.001}) {
      EXPECT(COMMLIB_PENDING, commlib_probe(self.comm, COMMLIB_ANY, 0, timeout, &found, nullptr));
    }
  }
});

const Scenario sendrecv("sendrecv", [](Rank& self) {
  for (const int64_t count : kMessageCounts) {
    Values x = input(self.rank, count);
    OK(commlib_sendrecv(self.comm, Tensor(x), self.next(), Tensor(x), self.previous(), 0, nullptr));
    CHECK(x == input(self.previous(), count));
    const int dst = self.next() ? self.next() : COMMLIB_NO_RANK;
    const int src = self.rank ? self.previous() : COMMLIB_NO_RANK;
    Values own = input(self.rank, count), out = own;
    OK(commlib_sendrecv(self.comm, Tensor(own), dst, Tensor(out), src, 1, nullptr));
    CHECK(out == input(self.rank ? src : 0, count));
  }
});

const Scenario cancel_and_watch("cancel_and_watch", [](Rank& self) {
  constexpr int kRounds = 200;
  std::thread sender([&] {
    for (int32_t number = 0; number < kRounds; ++number) {
      OK(commlib_send(self.comm, Tensor(&number, 1), self.next(), 0, nullptr));
    }
  });
  for (int32_t expected = 0, got = -1, tries = 0; expected < kRounds; ++tries) {
    Request receive;
    std::atomic<int> ends = 0;
    OK(commlib_recv(self.comm, Tensor(&got, 1), tries % 2 ? COMMLIB_ANY : self.previous(), 0,
                    receive));
    const auto count = [](void* counter) { ++*static_cast<std::atomic<int>*>(counter); };
    OK(commlib_watch(receive.get(), count, &ends));
    int cancelled = -1;
    OK(commlib_cancel(receive.get(), &cancelled));
    OK(commlib_unwatch(receive.get(), &ends));
    CHECK(ends == 1);
    EXPECT(cancelled ? COMMLIB_CANCELLED : COMMLIB_OK, receive.wait(0));
    CHECK(cancelled || got == expected++);
  }
  sender.join();
  check_works(self.comm);
});

const Scenario wait_any("wait_any", [](Rank& self) {
  int32_t values[2] = {}, mine = self.rank;
  Request receives[2];
  for (int tag : {0, 1}) {
    OK(commlib_recv(self.comm, Tensor(values + tag, 1), COMMLIB_ANY, tag, receives[tag]));
  }
  commlib_request* requests[] = {receives[0].get(), receives[1].get()};
  size_t index = 9;
  EXPECT(COMMLIB_PENDING, commlib_wait_any(requests, 2, 0.001, &index));
  for (const size_t tag : {1, 0}) {
    self.sync();
    OK(commlib_send(self.comm, Tensor(&mine, 1), self.next(), tag, nullptr));
    OK(commlib_wait_any(requests, 2, -1, &index));
    CHECK(index == tag && values[tag] == self.previous());
    requests[tag] = nullptr;
  }
  EXPECT(COMMLIB_BAD_VALUE, commlib_wait_any(requests, 2, -1, &index));
});

const Scenario structs("structs", [](Rank& self) {
  struct Triple {
    int32_t values[3];
  };
  int32_t dtype = -1, again = -1;
  OK(commlib_opaque_dtype("triple", sizeof(Triple), &dtype));
  OK(commlib_opaque_dtype("triple", sizeof(Triple), &again));
  CHECK(dtype == again && commlib_dtype_size(dtype) == 12);
  CHECK(std::strcmp(commlib_dtype_name(dtype), "triple") == 0);
  EXPECT(COMMLIB_BAD_VALUE, commlib_opaque_dtype("empty", 0, &again));

  // Rank r gets r triples, from every other one of the root's.
  std::vector<int64_t> splits;
  for (int r = 0; r < self.size; ++r) splits.push_back(r);
  const int rows = self.size * (self.size - 1) / 2, first = self.rank * (self.rank - 1) / 2;
  Values all = input(0, 6 * rows + 1), mine;
  Tensor x(all.data(), rows, 6);
  x->dtype = dtype;
  commlib_options options = allocating_into(mine);
  options.splits = splits.data();
  OK(commlib_scatter(self.comm, x, nullptr, 0, &options));
  CHECK(std::ssize(mine) == 3 * self.rank);
  for (int i = 0; i < std::ssize(mine); ++i) CHECK(mine[i] == all[(first + i / 3) * 6 + i % 3]);
  EXPECT(COMMLIB_BAD_TYPE, commlib_allreduce(self.comm, x, x, COMMLIB_SUM, nullptr));
});

const Scenario scan("scan", [](Rank& self) {
  for (const int64_t count : kMessageCounts) {
    for (const int exclusive : {0, 1}) {
      Values x = input(self.rank, count);
      OK(commlib_scan(self.comm, Tensor(x), Tensor(x), COMMLIB_SUM, exclusive, nullptr));
      CHECK(x == total(self.rank + !exclusive, count));
    }
  }
});

}  // namespace
