// The flight record: the last calls of each of this process's communicators. It may lie in memory
// that another process holds, and is consistent at every instant, so it survives even SIGKILL.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "collectives/call.h"
#include "control/group.h"

namespace commlib::record {

// A change to the structs below, or to the values of Kind, needs a new version, unless it only
// gives a meaning to values that were never written.
inline constexpr uint64_t kVersion = 1;
inline constexpr uint64_t kMagic = 0x636d6c62'00000000;

// Stores release and loads acquire, which keeps them in order, and on x86 costs nothing.
class Word {
 public:
  void operator=(uint64_t value) { value_.store(value, std::memory_order_release); }
  operator uint64_t() const { return value_.load(std::memory_order_acquire); }
  bool replace(uint64_t old, uint64_t value) { return value_.compare_exchange_strong(old, value); }
  uint64_t increment() { return ++value_; }

 private:
  std::atomic<uint64_t> value_;
};

// What a call is, apart from its numbers.
struct Form {
  uint8_t kind, op, dtype, ndim;
  uint8_t device, has_tensor, is_invalid, unused;
};

// One call. A reader that finds the same `serial` before and after has a consistent copy.
struct alignas(128) Entry {
  static constexpr uint64_t kLost = uint64_t{1} << 32;
  static constexpr int kDims = 9;  // a tensor with more is noted as flat, an opaque one as bytes

  Word serial;   // counts the communicator's calls; zero while the entry is rewritten
  Word outcome;  // zero while it runs, and then one more than its status
  // Nanoseconds of the host's monotonic clock: of its first wait, and then of its end. Until
  // either it is zero, so that a quick call reads the clock only once.
  Word time;
  Word number;
  Word form;
  Word root_and_tag;
  // One more than the member that it waits for, if known. With kLost, the lost member.
  Word awaited;
  Word dims[kDims];
};

// One communicator.
struct CommRecord {
  static constexpr int kCollectives = 32, kMessages = 16, kMembers = 240, kWords = 245;
  enum State : uint64_t { kFree, kClaimed, kOpen, kClosed };

  Word state;
  Word stamp;  // orders the communicators by when they were opened, or closed
  Word job, id, parent, pid, member, rank, size;
  // The members of a group that was split off, if there are at most kMembers. Then as much of its
  // name as fits.
  Word words[kWords];
  Word name_size;
  Word global_rank;  // one more than it, or zero if the group has none
  Entry collectives[kCollectives];
  Entry messages[kMessages];

  size_t listed_members() const {
    const uint64_t count = size;
    return parent && count <= kMembers ? count : 0;
  }
};
static_assert(sizeof(CommRecord) == 8192);

// All zeros is an empty record. Several processes may share one.
struct Layout {
  Word format;  // kMagic + kVersion
  Word stamps;
  CommRecord comms[127];
};
static_assert(sizeof(Layout) <= COMMLIB_RECORD_SIZE);

// Communicators that are made from now on write to `memory`.
void keep_in(void* memory, size_t size);
Layout& current();
// The open communicators of this process for which that had no room.
std::vector<std::shared_ptr<const CommRecord>> overflow();

// Which part of a record to describe.
struct Selection {
  std::optional<std::pair<uint64_t, int>> member = {};  // of a job: only its open communicators
  size_t depth = SIZE_MAX;                              // calls that are over, of each communicator
  // In bytes. Those that have been idle the longest are left out first.
  size_t room = SIZE_MAX;
  size_t most_idle = SIZE_MAX;  // communicators with no call that runs or has failed
};
// This process's record as a JSON array, which docs/diagnostics.md explains. It may be written
// meanwhile.
std::string describe(const Selection& selection = {});
// The same for a copy, which may be damaged. Throws if that is no record of this version.
std::string describe(std::span<const std::byte> copy);

// Where a call has been noted.
struct Mark {
  Entry* entry = nullptr;
  uint64_t serial = 0;

  bool holds() const { return entry && entry->serial == serial; }
};

// Writes one communicator's record. Only the thread that drives may use it.
class Writer {
 public:
  Writer(const JobInfo& job, const Group& group);
  ~Writer();

  Mark begin(const Call& call);
  void await(const Mark& mark, int rank) const;
  void end(const Mark& mark, const Error& error);

 private:
  Entry& place_for(const Call& call);

  const Group& group_;
  Layout& layout_;
  std::shared_ptr<CommRecord> spare_;  // if the record is full
  CommRecord* comm_;
  uint64_t serial_ = 0;
  int next_message_ = 0;
  uint16_t running_messages_ = 0;  // a bit for each entry
  static_assert(CommRecord::kMessages == 16);
};

// Cheaper than the exact clock, and good to some milliseconds.
inline uint64_t coarse_time() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return time.tv_sec * uint64_t{1'000'000'000} + time.tv_nsec;
}

}  // namespace commlib::record
