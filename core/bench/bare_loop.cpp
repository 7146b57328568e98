// The floor for a two-rank float32 allreduce on this machine: the same memory traffic, with no
// Python, no agreement, no error handling and no sleeping. docs/performance.md says how to run it.
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace {

constexpr size_t kLargest = (64 << 20) / sizeof(float), kPiece = (256 << 10) / sizeof(float);

struct RankSlot {
  alignas(128) std::atomic<unsigned> step;
  alignas(4096) float cell[kPiece];
  float shared[kLargest];
};

RankSlot *mine, *theirs;
int rank;
pid_t peer;

void step() {
  const unsigned step = ++mine->step;
  while (theirs->step < step) {
  }
}

void add_both_ways(float* __restrict a, float* __restrict b, size_t count) {
  for (size_t i = 0; i < count; ++i) a[i] = b[i] = a[i] + b[i];
}

// Each rank sums one half. These return false if the kernel refuses the method.
bool staged(float* x, size_t count) {
  const size_t half = count / 2, piece = std::min(kPiece, half);
  for (size_t at = 0; at < half; at += piece) {
    float* other_half = x + (1 - rank) * half + at;
    for (size_t i = 0; i < piece; ++i) mine->cell[i] = other_half[i];
    step();
    add_both_ways(x + rank * half + at, theirs->cell, piece);
    step();
    for (size_t i = 0; i < piece; ++i) other_half[i] = mine->cell[i];
  }
  return true;
}

bool shared(float*, size_t count) {
  step();
  add_both_ways(mine->shared + rank * count / 2, theirs->shared + rank * count / 2, count / 2);
  step();
  return true;
}

// The arrays were allocated before the fork, so they have one address in both processes.
bool attached(float* x, size_t count) {
  const size_t half = count / 2, piece = std::min(kPiece, half);
  bool allowed = true;
  step();
  for (float* at = x + rank * half; at < x + (rank + 1) * half; at += piece) {
    const iovec local = {mine->cell, piece * sizeof(float)}, remote = {at, local.iov_len};
    allowed &= process_vm_readv(peer, &local, 1, &remote, 1, 0) > 0;
    add_both_ways(at, mine->cell, piece);
    allowed &= process_vm_writev(peer, &local, 1, &remote, 1, 0) > 0;
  }
  step();
  return allowed;
}

// The least that a broadcast can do: the receiver copies the tensor, in place and with no waiting.
bool one_copy(float* x, size_t count) {
  std::copy_n(theirs->shared, rank * count, x);
  asm volatile("" : : : "memory");
  return true;
}

void* map(size_t bytes, int sharing) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) std::exit((std::perror("mmap"), 1));
  madvise(data, bytes, MADV_HUGEPAGE);
  return data;
}

void bind_to_own_core() {
  cpu_set_t usable, own = {};
  sched_getaffinity(0, sizeof usable, &usable);
  for (int core = 0, seen = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &usable) && seen++ == rank) CPU_SET(core, &own);
  }
  sched_setaffinity(0, sizeof own, &own);
}

}  // namespace

int main() {
  auto* rank_slots = static_cast<RankSlot*>(map(2 * sizeof(RankSlot), MAP_SHARED));
  auto* x = static_cast<float*>(map(kLargest * sizeof(float), MAP_PRIVATE));
  const pid_t parent = getpid(), child = fork();
  if (child < 0) return std::perror("fork"), 1;
  rank = child == 0;
  peer = rank ? parent : child;
  prctl(PR_SET_PDEATHSIG, rank ? SIGKILL : 0);
  alarm(120);  // nothing else would end a spin whose peer has died
  mine = rank_slots + rank;
  theirs = rank_slots + 1 - rank;
  bind_to_own_core();
  std::fill_n(x, kLargest, 0);
  std::fill_n(mine->shared, kLargest, 0);

  if (!rank)
    std::printf("%10s %10s %10s %10s %10s   (microseconds)\n", "bytes", "staged", "shared",
                "attached", "one copy");
  for (const size_t bytes : {8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20}) {
    if (!rank) std::printf("%10zu", bytes);
    for (const auto method : {staged, shared, attached, one_copy}) {
      const size_t calls = std::clamp<size_t>((32 << 20) / bytes, 2, 2000);
      std::vector<double> times;
      bool allowed = true;
      for (int batch = 0; batch < 9; ++batch) {
        step();
        const auto start = std::chrono::steady_clock::now();
        for (size_t call = 0; call < calls; ++call) allowed &= method(x, bytes / sizeof(float));
        step();
        const std::chrono::duration<double, std::micro> took =
            std::chrono::steady_clock::now() - start;
        times.push_back(took.count() / calls);
      }
      std::ranges::sort(times);
      if (!rank) allowed ? std::printf(" %10.2f", times[4]) : std::printf(" %10s", "refused");
    }
    if (!rank) std::puts("");
  }
  if (!rank) wait(nullptr);
}
