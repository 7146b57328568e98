// Runs allreduce on arrays that a test sends, with a thread for each rank.
//
// A request is a line "DTYPE OP COUNT", and then the bytes of each rank's input. The answer is the
// bytes of each rank's output.
#include <cstdio>
#include <cstring>

#include "ranks.h"

namespace {

constexpr char kGuard = 0x5a;

struct Call {
  int32_t dtype = 0, op = 0;
  int64_t count = 0;
};

int32_t dtype_named(const char* name) {
  for (int32_t dtype = 0; commlib_dtype_name(dtype); ++dtype) {
    if (std::strcmp(name, commlib_dtype_name(dtype)) == 0) return dtype;
  }
  return -1;
}

bool read_call(Call& call) {
  char line[80], dtype[20];
  if (!std::fgets(line, sizeof line, stdin)) return false;
  CHECK(std::sscanf(line, "%19s %d %ld", dtype, &call.op, &call.count) == 3);
  call.dtype = dtype_named(dtype);
  return true;
}

void in_turn(Rank& self, const std::function<void()>& step) {
  for (int rank = 0; rank < self.size; ++rank) {
    if (rank == self.rank) step();
    self.sync();
  }
}

void serve(Rank& self) {
  static Call call;
  static bool more;
  if (self.rank == 0) std::puts(commlib_kernel(self.comm));
  // As a framework may leave a thread: flushing subnormals, and rounding towards zero.
  asm volatile("msr fpcr, %0" : : "r"(uint64_t{0x1c00000}));
  for (;;) {
    if (self.rank == 0) {
      std::fflush(stdout);
      more = read_call(call);
    }
    self.sync();
    if (!more) return;

    // One byte in, so that nothing is aligned.
    const size_t bytes = call.count * commlib_dtype_size(call.dtype);
    std::vector<char> in(bytes + 1), out(bytes + 2, kGuard);
    in_turn(self, [&] { CHECK(std::fread(in.data() + 1, 1, bytes, stdin) == bytes); });
    const commlib_tensor from = {in.data() + 1, call.dtype, 1, &call.count};
    const commlib_tensor to = {out.data() + 1, call.dtype, 1, &call.count};
    OK(commlib_allreduce(self.comm, &from, &to, call.op, nullptr));
    CHECK(out.front() == kGuard && out.back() == kGuard);
    in_turn(self, [&] { std::fwrite(out.data() + 1, 1, bytes, stdout); });
  }
}

const Scenario kServe("serve", serve);

}  // namespace
