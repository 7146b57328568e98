#include "memory/region.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <string_view>

#include "base/host.h"
#include "memory/eligibility.h"

namespace commlib {
namespace {

// The first calls are only counted, which needs no memory.
constexpr size_t kUntracked = 2;
constexpr size_t kMostTrackedSlices = 4096;
// From this size on, NumPy asks for huge pages.
constexpr size_t kHugeAllocation = 4 << 20;

struct Process {
  std::weak_ptr<Arena> arena;
  uint64_t serials = 0;
  size_t promoted_bytes = 0, promoted_ranges = 0;
};

// Never destroyed: arrays may outlive static destructors.
Process& process() {
  static auto* state = new Process;
  return *state;
}

uintptr_t address_of(const std::byte* data) { return reinterpret_cast<uintptr_t>(data); }

size_t whole_pages(const std::byte* data, size_t size) {
  const uintptr_t first = round_up(address_of(data), page_size());
  return std::max(round_down(address_of(data) + size, page_size()), first) - first;
}

}  // namespace

Region::Region(std::byte* allocation, size_t size)
    : start_(allocation + (-address_of(allocation) & (page_size() - 1))),
      size_(whole_pages(allocation, size)) {}

Region::Region(Mapping memory)
    : owned_(std::move(memory)), start_(owned_.get()), size_(owned_.get_deleter().size) {}

size_t Region::promoted_bytes() { return process().promoted_bytes; }

void Region::update_shared(auto change) {
  const size_t bytes = shared_.bytes(), ranges = shared_.ranges().size();
  change();
  if (owned_) return;
  process().promoted_bytes += shared_.bytes() - bytes;
  process().promoted_ranges += shared_.ranges().size() - ranges;
}

bool Region::share(Range pages, bool keeps_values) {
  if (!arena_) {
    std::shared_ptr<Arena> arena = process().arena.lock();
    if (!arena) process().arena = arena = Arena::create();
    const auto offset = arena ? arena->reserve(start_, size_) : std::nullopt;
    if (!offset) return false;
    name_ = {++process().serials, arena->name(), *offset, size_};
    arena_ = std::move(arena);
  }
  if (!arena_->share(start_ + pages.begin, pages.size(), name_.offset + pages.begin,
                     keeps_values)) {
    return false;
  }
  update_shared([&] { shared_.add(pages); });
  if (!replaced_.size()) replaced_ = pages;
  replaced_ = {std::min(replaced_.begin, pages.begin), std::max(replaced_.end, pages.end)};
  return true;
}

void Region::share_all() { share({0, size_}, false); }

// Uses are counted for each slice, so that a pass through a large array promotes nothing. They are
// weighed by their size, so that many short uses do not promote one long slice.
void Region::use(Range pages, bool is_alone, const Log& log) {
  if (++calls_ <= kUntracked) return;
  if (used_bytes_.size() > kMostTrackedSlices) used_bytes_.clear();
  size_t& used = used_bytes_[pages.begin];
  used += pages.size();
  if (calls_ == kUntracked + 1) used += kUntracked * pages.size();
  if (used / pages.size() < kUsesBeforePromotion << refusals_) return;
  if (const char* reason = promote(pages, is_alone, log)) {
    if (!refusals_++) log.debug("an array of ", size_, " bytes is not promoted: ", reason);
    used = 0;
  } else if (is_shared(pages)) {
    used_bytes_.erase(pages.begin);
  }
}

// Returns why it could not.
const char* Region::promote(Range pages, bool is_alone, const Log& log) {
  if (!replaced_.size() && !is_private_anonymous(start_, size_)) return "it is not private memory";
  if (const char* reason = reason_to_keep(start_, size_)) return reason;
  if (is_retired_) {
    if (!is_alone) return "other calls are still using its old pages";
    make_private({0, size_});
    arena_->free(name_.offset, size_);
    arena_.reset();
    is_retired_ = false;
  }
  const std::vector<Range> gaps = shared_.gaps_in(pages);
  size_t missing = 0;
  for (const Range gap : gaps) missing += gap.size();
  const size_t most = std::min(kMostPromotedBytes, total_memory() / 8);
  const bool is_over_cap =
      process().promoted_bytes + missing > most || process().promoted_ranges >= kMostPromotedRanges;
  if (is_over_cap && !owned_) return "this process has promoted as much as it may";
  size_t done = 0;
  for (Range gap : gaps) {
    if (done + kHugePage > kMostPromotedAtOnce) break;
    // The cut lies between two huge pages.
    const uintptr_t cut = address_of(start_) + gap.begin + kMostPromotedAtOnce - done;
    gap.end = std::min(gap.end, round_down(cut, kHugePage) - address_of(start_));
    if (!share(gap, true)) return "the kernel refuses";
    done += gap.size();
  }
  log.debug("promoted ", done, " bytes of an array");
  return nullptr;
}

void Region::make_private(Range pages) {
  for (const Range shared : shared_.ranges()) {
    const Range part = shared.within(pages);
    if (!part.size()) continue;
    arena_->make_private(start_ + part.begin, part.size(), name_.offset + part.begin);
  }
  update_shared([&] { shared_.remove(pages); });
}

void Region::detach(Range pages) {
  is_retired_ = true;
  make_private(pages);
}

bool Region::restore(bool keeps_values) {
  if (!replaced_.size()) return true;
  std::byte* const first = start_ + replaced_.begin;
  const size_t size = replaced_.size();
  if (keeps_values) {
    Mapping copy = map_private(size, address_of(first));
    if (copy) std::memcpy(copy.get(), first, size);
    if (!move_pages(std::move(copy), first)) return false;
  } else if (!owned_) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (mmap(first, size, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) return false;
    // The kernel joins a mapping to its neighbours only if their settings are the same.
    if (size_ + 2 * page_size() > kHugeAllocation) madvise(first, size, MADV_HUGEPAGE);
  }
  if (arena_) arena_->free(name_.offset, size_);
  update_shared([&] { shared_ = {}; });
  return true;
}

void Region::copy_for_child() {
  if (shared_.ranges().empty()) return;
  if (!copy_ && !(copy_ = map_private(size_, address_of(start_)))) return;
  for (const Range shared : shared_.ranges()) {
    for (size_t at = shared.begin; at < shared.end; at += kHugePage) {
      const size_t size = std::min(kHugePage, shared.end - at);
      std::byte* const to = copy_.get() + at;
      if (std::memcmp(to, start_ + at, size) != 0) std::memcpy(to, start_ + at, size);
    }
  }
}

void Region::switch_to_copy() {
  for (const Range shared : shared_.ranges()) {
    std::byte* const pages = start_ + shared.begin;
    if (copy_ && move_pages(copy_.get() + shared.begin, shared.size(), pages)) continue;
    // Memory has run out. A use now ends the child, which would otherwise share the parent's array.
    mprotect(pages, shared.size(), PROT_NONE);
    constexpr std::string_view kWarning =
        "commlib: there was no memory to copy a mapped array for this forked process, which will "
        "crash if it uses the array\n";
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kWarning.data(), kWarning.size());
  }
  drop_copy();
  update_shared([&] { shared_ = {}; });
  is_retired_ = false;
  // The fork has closed the arena's descriptor, so its destructor must not run.
  if (arena_) new std::shared_ptr<Arena>(std::move(arena_));
  process().arena.reset();
}

}  // namespace commlib
