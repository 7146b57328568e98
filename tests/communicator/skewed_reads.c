// Preloaded into a rank, this decides how long its direct reads seem to take, and counts them.
// SKEW_MS is added to the thread's clock for each read, and with REFUSE the read fails.
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

int direct_reads;
static __thread long long skew_ns;

ssize_t process_vm_readv(pid_t pid, const struct iovec* local, unsigned long local_count,
                         const struct iovec* remote, unsigned long remote_count,
                         unsigned long flags) {
  __atomic_add_fetch(&direct_reads, 1, __ATOMIC_RELAXED);
  if (getenv("REFUSE")) {
    errno = EPERM;
    return -1;
  }
  if (getenv("SKEW_MS")) skew_ns += atoll(getenv("SKEW_MS")) * 1000000;
  return syscall(SYS_process_vm_readv, pid, local, local_count, remote, remote_count, flags);
}

int clock_gettime(clockid_t clock, struct timespec* time) {
  const int result = (int)syscall(SYS_clock_gettime, clock, time);
  if (result == 0 && clock == CLOCK_MONOTONIC) {
    const long long ns = time->tv_sec * 1000000000LL + time->tv_nsec + skew_ns;
    *time = (struct timespec){ns / 1000000000, ns % 1000000000};
  }
  return result;
}
