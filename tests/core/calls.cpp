// Calls that succeed.
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <thread>

#include "ranks.h"

namespace {

constexpr int64_t kCounts[] = {0, 1, 13, 1000, 20'011, 300'007};

Values joined(int size, const std::function<Values(int)>& part) {
  Values whole;
  for (int r = 0; r < size; ++r) std::ranges::copy(part(r), std::back_inserter(whole));
  return whole;
}

// Runs a call into an `out` of its own, then into allocated memory, then as a request.
void check_result(
    const Values& expected, bool has_result,
    const std::function<commlib_status(const commlib_tensor*, const commlib_options*)>& call) {
  Values out(expected.size(), -1);
  OK(call(Tensor(out), nullptr));
  CHECK(!has_result || out == expected);

  Values allocated;
  commlib_request* request = nullptr;
  commlib_options options = {.struct_size = sizeof options, .allocate_context = &allocated};
  options.allocate = [](void* context, const commlib_tensor* result, size_t bytes, uint32_t) {
    CHECK(result->dtype == COMMLIB_INT32 && result->ndim == 1);
    CHECK(bytes == 4 * static_cast<size_t>(result->shape[0]));
    Values& values = *static_cast<Values*>(context);
    values.reserve(1);
    values.assign(bytes / 4, -1);
    return static_cast<void*>(values.data());
  };
  OK(call(nullptr, &options));
  CHECK(allocated == (has_result ? expected : Values()));

  allocated.clear();
  options.request = &request;
  OK(call(nullptr, &options));
  OK(commlib_wait(request, -1));
  CHECK(allocated == (has_result ? expected : Values()));
  commlib_request_free(request);
}

const Scenario collectives("collectives", [](Rank& self) {
  commlib_comm* comm = self.comm;
  const int size = self.size, root = size - 1;
  const bool at_root = self.rank == root;
  for (const int64_t count : kCounts) {
    Values x = input(self.rank, count), ragged = input(self.rank, count * self.rank / size);
    const Values gathered = joined(size, [&](int r) { return input(r, count * r / size); });
    check_result(total(size, count), true, [&](auto out, auto options) {
      return commlib_allreduce(comm, Tensor(x), out, COMMLIB_SUM, options);
    });
    check_result(input(size - 1, count), at_root, [&](auto out, auto options) {
      return commlib_reduce(comm, Tensor(x), out, COMMLIB_MAX, root, options);
    });
    check_result(share(total(size, count), self.rank, size), true, [&](auto out, auto options) {
      return commlib_reduce_scatter(comm, Tensor(x), out, COMMLIB_SUM, options);
    });
    check_result(input(root, count), true, [&](auto out, auto options) {
      return commlib_broadcast(comm, Tensor(x), out, root, options);
    });
    check_result(gathered, true, [&](auto out, auto options) {
      return commlib_allgather(comm, Tensor(ragged), out, options);
    });
    check_result(gathered, at_root, [&](auto out, auto options) {
      return commlib_gather(comm, Tensor(ragged), out, root, options);
    });
    check_result(share(input(root, count), self.rank, size), true, [&](auto out, auto options) {
      const Tensor in(x);
      return commlib_scatter(comm, at_root ? static_cast<const commlib_tensor*>(in) : nullptr, out,
                             root, options);
    });
    const auto from = [&](int r) { return share(input(r, count), self.rank, size); };
    std::vector<int64_t> received(size, -1);
    check_result(joined(size, from), true, [&](auto out, auto options) {
      return commlib_alltoall(comm, Tensor(x), out, nullptr, received.data(), options);
    });
    CHECK(received == std::vector<int64_t>(size, std::ssize(from(0))));
    CHECK(x == input(self.rank, count));
    OK(commlib_barrier(comm, nullptr));
  }
});

const Scenario layouts("layouts", [](Rank& self) {
  for (const int64_t count : kCounts) {
    if (count == 0) continue;
    const Values mine = input(self.rank, count), sum = total(self.size, count);
    // Every other element, with its bytes swapped, into the same memory backwards.
    Values memory(2 * count - 1);
    for (int64_t i = 0; i < count; ++i) memory[2 * i] = __builtin_bswap32(mine[i]);
    Tensor in(memory.data(), count, 2), out(&memory[count - 1], count, -1);
    in->flags = COMMLIB_TENSOR_SWAPPED;
    OK(commlib_allreduce(self.comm, in, out, COMMLIB_SUM, nullptr));
    CHECK(std::equal(sum.rbegin(), sum.rend(), memory.begin()));

    std::vector<char> bytes(4 * count + 1);
    std::memcpy(&bytes[1], mine.data(), 4 * count);
    Tensor misaligned(nullptr, count);
    misaligned->data = &bytes[1];
    OK(commlib_allreduce(self.comm, misaligned, misaligned, COMMLIB_SUM, nullptr));
    CHECK(std::memcmp(&bytes[1], sum.data(), 4 * count) == 0);
  }
});

// Buffers of the exact size, so that a kernel that passes the end of one is caught.
const Scenario kernels("kernels", [](Rank& self) {
  for (int dtype = 0; commlib_dtype_name(dtype); ++dtype) {
    for (const int op : {COMMLIB_SUM, COMMLIB_MEAN, COMMLIB_MIN, COMMLIB_MAX, COMMLIB_PROD}) {
      const bool refused = op == COMMLIB_MEAN ? dtype < COMMLIB_FLOAT16
                                              : dtype >= COMMLIB_COMPLEX64 &&
                                                    (op == COMMLIB_MIN || op == COMMLIB_MAX);
      for (const int64_t count : {1, 7, 65, 1027}) {
        // Large enough to overflow every integer type, and no float's NaN.
        std::vector<char> x(count * commlib_dtype_size(dtype), dtype == COMMLIB_BOOL ? 1 : 0x70);
        std::vector<char> y(x.size(), 0x55);
        const commlib_tensor in = {x.data(), dtype, 1, &count}, out = {y.data(), dtype, 1, &count};
        EXPECT(refused ? COMMLIB_BAD_TYPE : COMMLIB_OK,
               commlib_allreduce(self.comm, &in, &out, op, nullptr));
        if (refused) continue;
        CHECK((op != COMMLIB_MIN && op != COMMLIB_MAX) || x == y);
        CHECK(std::equal(y.begin() + commlib_dtype_size(dtype), y.end(), y.begin()));
      }
    }
  }
});

const Scenario messages("messages", [](Rank& self) {
  std::deque<Values> sent;
  std::deque<Request> requests;
  for (int tag = 0; tag < std::ssize(kCounts); ++tag) {
    sent.push_back(input(self.rank, kCounts[tag]));
    OK(commlib_send(self.comm, Tensor(sent.back()), self.next(), tag, requests.emplace_back()));
  }
  check_works(self.comm);
  for (int tag = std::ssize(kCounts); tag-- > 0;) {
    Values out(kCounts[tag]);
    OK(commlib_recv(self.comm, Tensor(out), self.previous(), tag, nullptr));
    CHECK(out == input(self.previous(), kCounts[tag]));
  }
  for (Request& request : requests) OK(request.wait());
});

const Scenario requests("requests", [](Rank& self) {
  std::deque<Values> data;
  std::deque<Request> pending;
  if (self.rank != 0) self.sync();
  for (const int64_t count : kCounts) {
    Values& x = data.emplace_back(input(self.rank, count));
    OK(commlib_allreduce(self.comm, Tensor(x), Tensor(x), COMMLIB_SUM, pending.emplace_back()));
  }
  if (self.rank == 0) {
    if (self.size > 1) EXPECT(COMMLIB_PENDING, pending[0].wait(0.01));
    self.sync();
  }
  // A request that is freed goes on.
  Values orphan = input(self.rank, 5000);
  OK(commlib_allreduce(self.comm, Tensor(orphan), Tensor(orphan), COMMLIB_SUM, Request()));
  while (!pending.back().done()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  CHECK(data.back() == total(self.size, std::ssize(data.back())));
  check_works(self.comm);
  CHECK(orphan == total(self.size, 5000));
  for (size_t i = pending.size(); i-- > 0;) {
    OK(pending[i].wait());
    OK(pending[i].wait(0));
    CHECK(data[i] == total(self.size, kCounts[i]));
  }
});

const Scenario threads("threads", [](Rank& self) {
  commlib_comm* other = nullptr;
  OK(commlib_split(self.comm, 0, 0, &other, nullptr));
  const auto collectives = [](commlib_comm* comm) {
    for (int i = 0; i < 50; ++i) check_works(comm);
  };
  const auto messages = [&](int tag) {
    for (const int64_t count : kCounts) {
      Values x = input(self.rank, count), out(count);
      Request sending;
      OK(commlib_send(self.comm, Tensor(x), self.next(), tag, sending));
      OK(commlib_recv(self.comm, Tensor(out), self.previous(), tag, nullptr));
      OK(sending.wait());
      CHECK(out == input(self.previous(), count));
    }
  };
  std::thread workers[] = {std::thread(collectives, self.comm), std::thread(collectives, other),
                           std::thread(messages, 1), std::thread(messages, 2)};
  for (std::thread& worker : workers) worker.join();
  commlib_destroy(other);
});

const Scenario split("split", [](Rank& self) {
  commlib_comm *half = nullptr, *rest = self.comm;
  OK(commlib_split(self.comm, self.rank % 2, -self.rank, &half, nullptr));
  OK(commlib_split(self.comm, self.rank ? 0 : COMMLIB_NO_COLOR, 0, &rest, nullptr));
  CHECK(commlib_size(half) == (self.size + 1 - self.rank % 2) / 2);
  CHECK(commlib_rank(half) == commlib_size(half) - 1 - self.rank / 2);
  CHECK((rest == nullptr) == (self.rank == 0));
  if (rest) {
    check_works(rest);
    commlib_destroy(rest);
  }
  commlib_destroy(self.comm);
  self.comm = half;
  check_works(half);
});

// With so few descriptors, the last groups share their connections.
const Scenario subgroups("subgroups", [](Rank& self) {
  const rlimit few = {256, 256};
  CHECK(setrlimit(RLIMIT_NOFILE, &few) == 0);
  std::vector<int32_t> reversed;
  for (int r = self.size; r-- > 0;) reversed.push_back(r);
  commlib_subgroup_config config = {
      .struct_size = sizeof config, .ranks = reversed.data(), .size = self.size, .name = "tp"};
  std::vector<commlib_comm*> groups(70);
  for (commlib_comm*& group : groups) OK(commlib_subgroup(self.comm, &config, &group));
  CHECK(commlib_rank(groups[0]) == self.size - 1 - self.rank);
  std::vector<std::thread> workers;
  for (commlib_comm* group : {groups[0], groups[68], groups[69]}) {
    workers.emplace_back([&, group] {
      for (const int64_t count : kCounts) {
        Values x = input(self.rank, count);
        Request request;
        OK(commlib_allreduce(group, Tensor(x), Tensor(x), COMMLIB_SUM, request));
        OK(request.wait());
        CHECK(x == total(self.size, count));
      }
    });
  }
  for (std::thread& worker : workers) worker.join();
  if (self.size > 1) {
    Values x(self.rank == 0 ? 1 : 2);
    EXPECT(COMMLIB_MISMATCH,
           commlib_allreduce(groups[69], Tensor(x), Tensor(x), COMMLIB_SUM, nullptr));
    CHECK(last_error_says("of group tp") && last_error_says("  rank 0  "));
  }
  for (commlib_comm* group : groups) commlib_destroy(group);

  config.timeout = -1;
  EXPECT(COMMLIB_BAD_VALUE, commlib_subgroup(self.comm, &config, &groups[0]));
  EXPECT(COMMLIB_BAD_VALUE, commlib_subgroup(self.comm, nullptr, &groups[0]));
  check_works(self.comm);
});

// One tensor, whose rows are allocations of their own.
struct InParts {
  InParts(const Values& whole, int parts) : count(std::ssize(whole)), bytes(4 * count / parts) {
    for (int r = 0; r < parts; ++r) {
      addresses.push_back(rows.emplace_back(share(whole, r, parts)).data());
    }
  }
  Values whole() const {
    return joined(std::ssize(rows), [&](int r) { return rows[r]; });
  }
  const commlib_tensor* get() {
    tensor = {addresses.data(), COMMLIB_INT32, 1, &count, &bytes, 0, 0, COMMLIB_TENSOR_PARTS};
    return &tensor;
  }

  int64_t count, bytes;
  std::deque<Values> rows;
  std::vector<int32_t*> addresses;
  commlib_tensor tensor = {};
};

const Scenario parts("parts", [](Rank& self) {
  const int size = self.size;
  for (const int64_t count : {1, 13, 70'001}) {
    const Values gathered = joined(size, [&](int r) { return input(r, count); });
    Values x = input(self.rank, count), out(count);
    InParts list(Values(size * count, -1), size);
    OK(commlib_allgather(self.comm, Tensor(x), list.get(), nullptr));
    CHECK(list.whole() == gathered);

    InParts terms(input(self.rank, size * count), size);
    OK(commlib_reduce_scatter(self.comm, terms.get(), Tensor(out), COMMLIB_SUM, nullptr));
    CHECK(out == share(total(size, size * count), self.rank, size));
    OK(commlib_allreduce(self.comm, terms.get(), terms.get(), COMMLIB_SUM, nullptr));
    CHECK(terms.whole() == total(size, size * count));
  }
  InParts list(Values(4), 2);
  const auto receive = [&] { return commlib_recv(self.comm, list.get(), 0, 0, nullptr); };
  list.addresses[1] = list.addresses[0];
  EXPECT(COMMLIB_BAD_VALUE, receive());
  list.addresses[1] = nullptr;
  EXPECT(COMMLIB_BAD_VALUE, receive());
  list.bytes = 6;
  EXPECT(COMMLIB_BAD_VALUE, receive());
});

const Scenario any_source("any_source", [](Rank& self) {
  for (const int64_t count : {1, 20'011}) {
    Values x = input(self.rank, count), out(count);
    const int tag = static_cast<int>(count);
    commlib_request* sending = nullptr;
    const commlib_options send = {.struct_size = sizeof send, .request = &sending};
    OK(commlib_send(self.comm, Tensor(x), 0, tag, &send));
    std::vector<bool> heard(self.size);
    for (int r = 0; r < self.size && self.rank == 0; ++r) {
      int32_t source = -1;
      const commlib_options receive = {.struct_size = sizeof receive, .source = &source};
      OK(commlib_recv(self.comm, Tensor(out), COMMLIB_ANY, tag, &receive));
      CHECK(!heard.at(source) && out == input(source, count));
      heard[source] = true;
    }
    OK(commlib_wait(sending, -1));
    commlib_request_free(sending);
  }
});

const Scenario empty("empty", [](Rank& self) {
  for (const int64_t count : kCounts) {
    void* memory = nullptr;
    OK(commlib_empty(self.comm, Tensor(nullptr, count), &memory, nullptr));
    CHECK(reinterpret_cast<uintptr_t>(memory) % 4096 == 0);
    auto* x = static_cast<int32_t*>(memory);
    for (int round = 0; round < 3; ++round) {
      std::ranges::copy(input(self.rank, count), x);
      OK(commlib_allreduce(self.comm, Tensor(x, count), Tensor(x, count), COMMLIB_SUM, nullptr));
      CHECK(Values(x, x + count) == total(self.size, count));
    }
    if (count == std::end(kCounts)[-1]) {
      commlib_close(self.comm);
      CHECK(Values(x, x + count) == total(self.size, count));
    }
    commlib_free(memory);
  }
});

// Every rank reads the record while the others write to it.
const Scenario record("record", [](Rank& self) {
  const char* json = nullptr;
  for (int round = 0; round < 40; ++round) {
    check_works(self.comm);
    OK(commlib_read_record(nullptr, 0, &json));
    const std::string last = "\"number\":" + std::to_string(round + 1) +
                             R"json(,"call":"allreduce(sum) int32[100]","state":"done")json";
    CHECK(std::string(json).find(last) != std::string::npos);
  }
  char small[64] = {};
  EXPECT(COMMLIB_BAD_VALUE, commlib_keep_record(small, sizeof small));
  EXPECT(COMMLIB_BAD_VALUE, commlib_read_record(small, sizeof small, &json));
  EXPECT(COMMLIB_BAD_VALUE, commlib_read_record(nullptr, 0, nullptr));
});

}  // namespace
