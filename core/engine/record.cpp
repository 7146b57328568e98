#include "engine/record.h"

#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <set>

#include "base/text.h"

namespace commlib::record {
namespace {

std::atomic<Layout*> kept = nullptr;

// Guarded by the fork mutex. Never destroyed: the core's threads may outlive static destructors.
std::set<std::shared_ptr<const CommRecord>>& spares() {
  static auto* all = new std::set<std::shared_ptr<const CommRecord>>;
  return *all;
}

void note_name(CommRecord& comm, const std::string& name) {
  const size_t first = comm.listed_members();
  std::string kept = printable(name, (CommRecord::kWords - first) * sizeof(Word));
  comm.name_size = kept.size();
  for (size_t at = 0; at < kept.size(); at += sizeof(Word)) {
    uint64_t word = 0;
    kept.copy(reinterpret_cast<char*>(&word), sizeof word, at);
    comm.words[first + at / sizeof word] = word;
  }
}

// An unused CommRecord, or else the one that was closed longest ago.
CommRecord* claim(Layout& layout) {
  while (true) {
    CommRecord* oldest = nullptr;
    for (CommRecord& comm : layout.comms) {
      if (comm.state.replace(CommRecord::kFree, CommRecord::kClaimed)) return &comm;
      if (comm.state == CommRecord::kClosed && (!oldest || comm.stamp < oldest->stamp)) {
        oldest = &comm;
      }
    }
    if (!oldest) return nullptr;
    if (!oldest->state.replace(CommRecord::kClosed, CommRecord::kClaimed)) continue;
    for (Entry& entry : oldest->collectives) entry.serial = 0;
    for (Entry& entry : oldest->messages) entry.serial = 0;
    return oldest;
  }
}

}  // namespace

void keep_in(void* memory, size_t size) {
  if (!memory || size < COMMLIB_RECORD_SIZE ||
      reinterpret_cast<uintptr_t>(memory) % alignof(Layout)) {
    throw Error{COMMLIB_BAD_VALUE, cat("a flight record needs ", COMMLIB_RECORD_SIZE,
                                       " bytes, aligned to ", alignof(Layout))};
  }
  auto* layout = static_cast<Layout*>(memory);
  if (!layout->format.replace(0, kMagic + kVersion) && layout->format != kMagic + kVersion) {
    throw Error{COMMLIB_BAD_VALUE,
                cat("the memory is neither zeroed nor a flight record of version ", kVersion)};
  }
  kept = layout;
}

Layout& current() {
  if (Layout* layout = kept) return *layout;
  // Mapped, so that only the records in use take memory.
  void* memory =
      mmap(nullptr, sizeof(Layout), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw_errno("map the flight record");
  auto* layout = static_cast<Layout*>(memory);
  layout->format = kMagic + kVersion;
  if (Layout* none = nullptr; !kept.compare_exchange_strong(none, layout)) {
    munmap(memory, sizeof(Layout));
  }
  return *kept;
}

std::vector<std::shared_ptr<const CommRecord>> overflow() {
  const std::lock_guard lock(fork_mutex());
  return {spares().begin(), spares().end()};
}

Writer::Writer(const JobInfo& job, const Group& group)
    : group_(group), layout_(current()), comm_(claim(layout_)) {
  if (!comm_) {
    comm_ = (spare_ = std::make_shared<CommRecord>()).get();
    const std::lock_guard lock(fork_mutex());
    spares().insert(spare_);
  }
  comm_->stamp = layout_.stamps.increment();
  comm_->job = job.id;
  comm_->id = group.id;
  comm_->parent = group.origin.parent;
  comm_->pid = getpid();
  comm_->member = job.me;
  comm_->rank = group.rank;
  comm_->size = group.size;
  for (size_t r = 0; r < comm_->listed_members(); ++r) comm_->words[r] = group.members[r];
  note_name(*comm_, group.naming.group);
  comm_->global_rank =
      group.naming.global_ranks.empty() ? 0 : group.naming.of(group.rank) + uint64_t{1};
  comm_->state = CommRecord::kOpen;
}

Writer::~Writer() {
  comm_->stamp = layout_.stamps.increment();
  comm_->state = CommRecord::kClosed;
  if (!spare_) return;
  const std::lock_guard lock(fork_mutex());
  spares().erase(spare_);
}

Entry& Writer::place_for(const Call& call) {
  if (call.is_collective()) return comm_->collectives[call.number % CommRecord::kCollectives];
  // A receive that has waited for long is overwritten last.
  const int skipped = std::countr_one(std::rotr(running_messages_, next_message_));
  const int index =
      (next_message_ + std::min(skipped, CommRecord::kMessages - 1)) % CommRecord::kMessages;
  next_message_ = index + 1;
  running_messages_ |= 1 << index;
  return comm_->messages[index];
}

Mark Writer::begin(const Call& call) {
  const View& view = call.kind == Kind::kRecv ? call.out : call.in;
  const Shape& shape = view.shape();
  const bool has_tensor = view && !call.error,
             flat = shape.ndim > Entry::kDims || shape.is_opaque();
  const int dtype = shape.is_opaque() ? COMMLIB_UINT8 : shape.dtype;
  const int ndim = !has_tensor ? 0 : flat ? 1 : shape.ndim;
  const auto byte = [](auto value) { return static_cast<uint8_t>(value); };

  Entry& entry = place_for(call);
  entry.serial = 0;
  entry.outcome = 0;
  entry.time = 0;
  entry.number = call.number;
  entry.form = std::bit_cast<uint64_t>(Form{byte(call.kind), byte(call.op), byte(dtype), byte(ndim),
                                            byte(shape.device), has_tensor,
                                            static_cast<bool>(call.error), 0});
  entry.root_and_tag =
      uint64_t{static_cast<uint32_t>(call.shown_root())} << 32 | uint32_t(call.tag);
  entry.awaited =
      call.is_collective() || call.awaits_any_source() ? 0 : group_.members[call.root] + 1;
  const int64_t* dims = shape.dims.data();
  for (int d = 0; d < ndim; ++d) entry.dims[d] = flat ? view.bytes() / shape.unit() : dims[d];
  entry.serial = ++serial_;
  return {&entry, serial_};
}

void Writer::await(const Mark& mark, int rank) const {
  if (!mark.holds()) return;
  if (!mark.entry->time) mark.entry->time = coarse_time();
  if (rank >= 0) mark.entry->awaited = group_.members[rank] + 1;
}

void Writer::end(const Mark& mark, const Error& error) {
  if (!mark.holds()) return;
  if (mark.entry >= comm_->messages) running_messages_ &= ~(1 << (mark.entry - comm_->messages));
  mark.entry->time = coarse_time();
  if (error.status == COMMLIB_PEER_LOST && !error.ranks.empty()) {
    mark.entry->awaited = Entry::kLost + group_.members[error.ranks.front()] + 1;
  }
  mark.entry->outcome = (error.status == COMMLIB_CANCELLED ? COMMLIB_OK : error.status) + 1;
}

}  // namespace commlib::record
