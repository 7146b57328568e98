// A seeded mix of allocations, frees, forks, other threads' writes and every call, on memory that
// peers map. Each buffer has a twin that commlib never sees, and the two must stay equal.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <random>
#include <thread>

#include "ranks.h"

namespace {

constexpr int kCallsToPromote = 32;
constexpr int64_t kCounts[] = {700, 16'384, 32'768, 34'001, 50'021, 100'003};
constexpr int64_t kLargeCount = 600'011;

enum Kind {
  kAllreduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllgather,
  kGather,
  kScatter,
  kAlltoall,
  kMessage,
  kKinds
};

class Random {
 public:
  explicit Random(unsigned seed) : engine_(seed) {}
  int64_t below(int64_t limit) { return static_cast<int64_t>(engine_() % limit); }
  bool one_in(int count) { return below(count) == 0; }

 private:
  std::mt19937_64 engine_;
};

class Buffer {
 public:
  enum Source { kEmpty, kRegistered, kUnregistered };

  Buffer(commlib_comm* comm, Source source, int64_t count) : twin(count), source_(source) {
    void* memory = nullptr;
    if (source == kEmpty) {
      OK(commlib_empty(comm, Tensor(nullptr, count), &memory, nullptr));
    } else {
      memory = std::calloc(count, 4);
    }
    if (source == kRegistered) OK(commlib_register_memory(memory, 4 * count));
    data = static_cast<int32_t*>(memory);
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() {
    if (source_ == kEmpty) {
      commlib_free(data);
      return;
    }
    if (source_ == kRegistered) OK(commlib_unregister_memory(data, true));
    CHECK(equals_twin() && !is_mappable());
    std::free(data);
  }

  bool equals_twin() const { return std::equal(twin.begin(), twin.end(), data); }
  bool is_promoted() const { return source_ != kEmpty && is_mappable(); }

  void increment(int64_t start, int64_t stop) {
    for (int64_t i = start; i < stop; ++i) {
      ++data[i];
      ++twin[i];
    }
  }

  int32_t* data;
  Values twin;

 private:
  bool is_mappable() const {
    const auto first = reinterpret_cast<uintptr_t>(data), last = first + 4 * twin.size();
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      if (line.find("commlib-arrays") == std::string::npos) continue;
      size_t dash = 0;
      const uintptr_t start = std::stoull(line, &dash, 16);
      if (start < last && first < std::stoull(line.substr(dash + 1), nullptr, 16)) return true;
    }
    return false;
  }

  Source source_;
};

struct Slice {
  Buffer* buffer;
  int64_t start, count;

  Tensor tensor() const { return {buffer->data + start, count}; }
  void expect(const Values& values) const {
    std::ranges::copy(values, buffer->twin.begin() + start);
  }
  void fill(const Values& values) const {
    expect(values);
    std::ranges::copy(values, buffer->data + start);
  }
};

// One rank's input to a call, and the result that it must get.
struct Case {
  Case(Kind kind, int rank, int size, int root, int64_t count, int32_t factor) {
    const bool is_uneven =
        (kind == kAllgather || kind == kGather || kind == kAlltoall) && count % 2;
    const auto given = [&](int r) {
      Values values = input(r, is_uneven ? count * (r + 1) / size : count);
      for (int32_t& value : values) value *= factor;
      return values;
    };
    x = given(rank);
    Values sum = total(size, count);
    for (int32_t& value : sum) value *= factor;
    if (kind == kAllreduce || kind == kReduce) expected = sum;
    if (kind == kReduceScatter) expected = share(sum, rank, size);
    if (kind == kBroadcast) expected = given(root);
    if (kind == kScatter) expected = share(given(root), rank, size);
    if (kind == kMessage) expected = given((rank + size - 1) % size);
    for (int r = 0; r < size && (kind == kAllgather || kind == kGather || kind == kAlltoall); ++r) {
      if (r == rank && kind != kAlltoall) own_start = std::ssize(expected);
      const Values part = kind == kAlltoall ? share(given(r), rank, size) : given(r);
      expected.insert(expected.end(), part.begin(), part.end());
    }
    if (kind == kAllreduce || kind == kReduce || kind == kBroadcast) own_start = 0;
    has_result = rank == root || (kind != kReduce && kind != kGather);
  }

  Values x, expected;
  bool has_result;
  int64_t own_start = -1;  // where in `out` the input may lie
};

commlib_status call(commlib_comm* comm, Kind kind, const commlib_tensor* in,
                    const commlib_tensor* out, int root, const commlib_options* options) {
  switch (kind) {
    case kAllreduce:
      return commlib_allreduce(comm, in, out, COMMLIB_SUM, options);
    case kReduce:
      return commlib_reduce(comm, in, out, COMMLIB_SUM, root, options);
    case kReduceScatter:
      return commlib_reduce_scatter(comm, in, out, COMMLIB_SUM, options);
    case kBroadcast:
      return commlib_broadcast(comm, in, out, root, options);
    case kAllgather:
      return commlib_allgather(comm, in, out, options);
    case kGather:
      return commlib_gather(comm, in, out, root, options);
    case kScatter:
      return commlib_scatter(comm, in, out, root, options);
    case kAlltoall:
      return commlib_alltoall(comm, in, out, nullptr, nullptr, options);
    default:
      const int rank = commlib_rank(comm), size = commlib_size(comm);
      Request sending;
      OK(commlib_send(comm, in, (rank + 1) % size, 0, sending));
      OK(commlib_recv(comm, out, (rank + size - 1) % size, 0, options));
      return sending.wait();
  }
}

class Program {
 public:
  Program(Rank& self, unsigned seed) : self_(self), common_(seed), own_(100 * seed + self.rank) {}

  void step(commlib_comm* comm, Kind kind) {
    const int rank = commlib_rank(comm), size = commlib_size(comm);
    const int root = static_cast<int>(common_.below(size));
    const int repeats = common_.one_in(2) ? 2 : kCallsToPromote + 3;
    const bool is_large = repeats == 2 && common_.one_in(6);
    const int64_t count = is_large ? kLargeCount : kCounts[common_.below(std::ssize(kCounts))];
    const Case cases[] = {{kind, rank, size, root, count, 1}, {kind, rank, size, root, count, -3}};
    const Slice out = place(std::ssize(cases[0].expected), nullptr);
    const Slice x = cases[0].own_start >= 0 && own_.one_in(2)
                        ? Slice{out.buffer, out.start + cases[0].own_start, std::ssize(cases[0].x)}
                        : place(std::ssize(cases[0].x), out.buffer);

    // The elements just before `out` share a page with it.
    std::atomic<bool> is_over = !own_.one_in(3);
    std::thread neighbour([&] {
      for (; !is_over; std::this_thread::yield()) {
        out.buffer->increment(std::max<int64_t>(0, out.start - 1500), out.start);
      }
    });
    for (int repeat = 0; repeat < repeats; ++repeat) {
      const Case& now = cases[repeat % 2];
      x.fill(now.x);
      if (own_.one_in(3)) {
        Request request;
        OK(call(comm, kind, x.tensor(), out.tensor(), root, request));
        OK(request.wait());
      } else {
        OK(call(comm, kind, x.tensor(), out.tensor(), root, nullptr));
      }
      if (!now.has_result) continue;
      out.expect(now.expected);
      CHECK(std::equal(now.expected.begin(), now.expected.end(), out.buffer->data + out.start));
    }
    is_over = true;
    neighbour.join();

    has_promoted |= x.buffer->is_promoted() || out.buffer->is_promoted();
    if (common_.one_in(5)) fork_on_rank_0();
    for (const auto& buffer : buffers_) CHECK(buffer->equals_twin());
    while (buffers_.size() > 4 || (!buffers_.empty() && own_.one_in(3))) {
      buffers_.erase(buffers_.begin() + own_.below(std::ssize(buffers_)));
    }
  }

  bool has_promoted = false;

 private:
  Slice place(int64_t count, const Buffer* avoided) {
    const auto fits = [&](const auto& buffer) {
      return buffer.get() != avoided && std::ssize(buffer->twin) >= count && !own_.one_in(3);
    };
    auto found = std::ranges::find_if(buffers_, fits);
    if (found == buffers_.end()) {
      const auto source = own_.one_in(6)   ? Buffer::kUnregistered
                          : own_.one_in(3) ? Buffer::kEmpty
                                           : Buffer::kRegistered;
      const int64_t length = count + (own_.one_in(2) ? own_.below(10'000) : count == 0);
      found = buffers_.insert(found, std::make_unique<Buffer>(self_.comm, source, length));
      CHECK((*found)->equals_twin());
    }
    return {found->get(), own_.below(std::ssize((*found)->twin) - count + 1), count};
  }

  // The other ranks are threads of this process, and a fork copies their memory too.
  void fork_on_rank_0() {
    self_.sync();
    if (self_.rank == 0) {
      int has_written[2];
      CHECK(pipe(has_written) == 0);
      const pid_t child = fork();
      char byte = 0;
      if (child == 0) CHECK(read(has_written[0], &byte, 1) == 1);
      for (const auto& buffer : buffers_) {
        CHECK(buffer->equals_twin());
        if (child == 0) std::fill_n(buffer->data, buffer->twin.size(), -1);
        if (child != 0) buffer->increment(0, std::ssize(buffer->twin));
      }
      if (child == 0) std::_Exit(0);
      int status = -1;
      CHECK(write(has_written[1], &byte, 1) == 1);
      CHECK(waitpid(child, &status, 0) == child && status == 0);
      for (const int end : has_written) close(end);
    }
    self_.sync();
  }

  Rank& self_;
  Random common_, own_;  // for the choices on which the ranks must agree, and for all others
  std::vector<std::unique_ptr<Buffer>> buffers_;
};

// SEEDS is the number of programs.
const Scenario mix("mix", [](Rank& self) {
  commlib_comm* half = nullptr;
  OK(commlib_split(self.comm, self.size > 3 && self.rank < 2, -self.rank, &half, nullptr));
  const char* seeds = std::getenv("SEEDS");
  static std::atomic<bool> has_promoted = false;  // on any rank
  for (int seed = 1; seed <= (seeds ? std::atoi(seeds) : 1); ++seed) {
    Program program(self, 10 * seed + self.size);
    for (int step = 0; step < 4 * kKinds; ++step) {
      program.step(step % 4 == 3 ? half : self.comm, static_cast<Kind>(step % kKinds));
    }
    if (program.has_promoted) has_promoted = true;
  }
  commlib_destroy(half);
  uint64_t promoted = 1, used = 0;
  self.sync();
  commlib_mapped_bytes(&promoted, &used);
  CHECK(has_promoted && promoted == 0 && used > 0);
});

}  // namespace
