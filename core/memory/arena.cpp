#include "memory/arena.h"

#include <fcntl.h>
#include <linux/falloc.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "base/text.h"

namespace commlib {
namespace {

// The oldest headers that we support lack these. A kernel that lacks them refuses, at no harm.
constexpr int kPopulateForWriting = 23, kCollapse = 25;

// Past this limit the kernel would send a signal that ends the process.
bool is_within_file_limit(uint64_t end) {
  rlimit limit;
  return getrlimit(RLIMIT_FSIZE, &limit) == 0 && end <= limit.rlim_cur;
}

}  // namespace

// /proc allows this between the processes of one user, whatever `ptrace_scope` is. The file is
// identified before it is opened, since opening a stranger's device or pipe could have effects.
Fd ArenaName::open() const {
  const std::string link = cat("/proc/", process, "/fd/", descriptor);
  const Fd found = Fd::open([&] { return ::open(link.c_str(), O_PATH | O_CLOEXEC); });
  struct stat facts;
  if (!found || fstat(found.get(), &facts) != 0) return {};
  if (facts.st_dev != device || facts.st_ino != inode) return {};
  const std::string own = cat("/proc/self/fd/", found.get());
  return Fd::open([&] { return ::open(own.c_str(), O_RDWR | O_CLOEXEC); });
}

std::shared_ptr<Arena> Arena::create() {
  auto arena = std::make_shared<Arena>();
  arena->file_ = create_memory_file("commlib-arrays");
  struct stat facts;
  if (!arena->file_ || fstat(arena->file_.get(), &facts) != 0) return nullptr;
  arena->name_ = {getpid(), arena->file_.get(), facts.st_dev, facts.st_ino};
  return arena;
}

std::optional<uint64_t> Arena::reserve(const std::byte* address, size_t size) {
  const uint64_t offset = end_ + (reinterpret_cast<uintptr_t>(address) - end_) % kHugePage;
  if (!is_within_file_limit(offset + size)) return {};
  if (ftruncate(file_.get(), static_cast<off_t>(offset + size)) != 0) return {};
  end_ = offset + size;
  return offset;
}

// NumPy's large arrays have huge pages, and its own work would be slower without. They also make
// all that follows several times cheaper. The kernel collapses only where it finds a page.
void Arena::use_huge_pages(std::byte* mapped, size_t size, uint64_t offset) {
  const uint64_t first = round_up(offset, kHugePage), last = round_down(offset + size, kHugePage);
  for (uint64_t at = first; at < last; at += kHugePage) {
    if (fallocate(file_.get(), 0, static_cast<off_t>(at), 1) != 0) return;
    if (madvise(mapped + (at - offset), kHugePage, kCollapse) != 0) return;
  }
}

// Unlike a store through the mapping, this reports a lack of memory.
bool Arena::write(const std::byte* from, size_t size, uint64_t offset) {
  return is_within_file_limit(offset + size) &&
         pwrite(file_.get(), from, size, static_cast<off_t>(offset)) == static_cast<ssize_t>(size);
}

bool Arena::share(std::byte* address, size_t size, uint64_t offset, bool keeps_values) {
  Mapping pages = map_file(file_.get(), offset, size);
  if (!pages) return false;
  use_huge_pages(pages.get(), size, offset);
  if ((keeps_values && !write(address, size, offset)) || !move_pages(std::move(pages), address)) {
    free(offset, size);
    return false;
  }
  if (keeps_values) madvise(address, size, kPopulateForWriting);
  return true;
}

void Arena::make_private(std::byte* address, size_t size, uint64_t offset) {
  // Copy-on-write, so that no write of another thread falls between a copy and the switch.
  if (mmap(address, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
           file_.get(), static_cast<off_t>(offset)) == MAP_FAILED) {
    // Only at the kernel's limit on mappings. To go on would risk wrong numbers.
    std::perror("commlib: cannot take an array out of shared memory");
    std::abort();
  }
  // The kernel copies each page that is written. The compiler would drop the addition of a constant
  // zero.
  const volatile unsigned char zero = 0;
  for (size_t at = 0; at < size; at += page_size()) {
    __atomic_fetch_add(reinterpret_cast<unsigned char*>(address + at), zero, __ATOMIC_RELAXED);
  }
}

void Arena::free(uint64_t offset, size_t size) {
  fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(size));
}

}  // namespace commlib
