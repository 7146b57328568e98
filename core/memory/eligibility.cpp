#include "memory/eligibility.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <filesystem>
#include <fstream>
#include <string>

namespace commlib {
namespace {

// The oldest headers that we support lack these.
constexpr int kWipeOnFork = 18, kKeepOnFork = 19;

// Also if the file has no such line.
bool may_be_above_zero(const std::string& file, const std::string& label) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(label)) return std::stoull(line.substr(label.size())) != 0;
  }
  return true;
}

// RDMA cards report what they pin here.
bool may_have_pinned_pages() { return may_be_above_zero("/proc/self/status", "VmPin:"); }

// Some kernels leave these out of VmPin in a process that may lock memory, as root's may.
bool may_be_ring_with_buffers(const std::filesystem::path& descriptor) {
  std::error_code error;
  return std::filesystem::read_symlink(descriptor, error) == "anon_inode:[io_uring]" &&
         may_be_above_zero("/proc/self/fdinfo/" + descriptor.filename().string(), "UserBufs:");
}

// By Linux's list of major numbers: null, zero and random; terminals; pseudo-terminals.
bool is_harmless_device(dev_t device) {
  const unsigned kind = major(device);
  return kind == 1 || kind == 4 || kind == 5 || (kind >= 136 && kind <= 143);
}

// The drivers of GPUs and other accelerators do not report what they pin. Each has to be opened as
// a character device before it can pin anything.
bool may_have_a_device_open() {
  std::error_code error;
  std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
  for (; !error && entry != end; entry.increment(error)) {
    struct stat facts;
    if (fstat(std::stoi(entry->path().filename()), &facts) != 0) continue;
    if (S_ISCHR(facts.st_mode) && !is_harmless_device(facts.st_rdev)) return true;
    if (!S_ISSOCK(facts.st_mode) && may_be_ring_with_buffers(entry->path())) return true;
  }
  return static_cast<bool>(error);
}

}  // namespace

// The kernel takes this advice for no other memory. The caller keeps forks out meanwhile.
bool is_private_anonymous(std::byte* pages, size_t size) {
  const bool is_taken = madvise(pages, size, kWipeOnFork) == 0;
  madvise(pages, size, kKeepOnFork);
  return is_taken;
}

const char* reason_to_keep(std::byte* pages, size_t size) {
  // This does nothing, but fails on locked pages.
  if (msync(pages, size, MS_ASYNC | MS_INVALIDATE) != 0) return "its pages are locked";
  if (may_have_pinned_pages()) return "this process may have pinned pages";
  if (may_have_a_device_open()) return "a device of this process may have registered its pages";
  return nullptr;
}

}  // namespace commlib
