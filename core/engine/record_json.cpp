// Reading a flight record.
#include <algorithm>
#include <bit>
#include <cstring>
#include <iomanip>
#include <map>

#include "base/text.h"
#include "engine/record.h"

namespace commlib::record {
namespace {

// The call as errors describe it. Empty if the entry is invalid.
std::string call_text(const Entry& entry) {
  const auto form = std::bit_cast<Form>(uint64_t{entry.form});
  if (form.kind > static_cast<int>(Kind::kLast)) return {};
  Call call(static_cast<Kind>(form.kind));
  if (form.is_invalid) return cat(call.name(), " with a bad argument");
  if (form.op >= kOpCount || !is_numeric(form.dtype) || form.ndim > Entry::kDims) return {};
  call.op = form.op;
  call.root = static_cast<int>(entry.root_and_tag >> 32);
  call.tag = static_cast<int>(entry.root_and_tag);
  Shape shape;
  shape.dtype = form.dtype;
  shape.device = form.device;
  shape.reset_dims(form.ndim);
  uint64_t bytes = shape.item();
  for (int d = 0; d < shape.ndim; ++d) {
    const uint64_t extent = entry.dims[d];
    if (__builtin_mul_overflow(bytes, std::max<uint64_t>(extent, 1), &bytes) || bytes >> 63) {
      return {};
    }
    shape.dims[d] = static_cast<int64_t>(extent);
  }
  if (form.has_tensor) (call.kind == Kind::kRecv ? call.out : call.in).assign_dense(&call, shape);
  return call.describe();
}

const char* state_name(uint64_t outcome) {
  if (!outcome) return "running";
  if (outcome - 1 == COMMLIB_OK) return "done";
  return outcome - 1 <= COMMLIB_MISMATCH ? "refused" : "failed";
}

// Adds the calls that run, and the last `depth` of the others, by their serial.
void add_calls(std::span<const Entry> entries, bool numbered, size_t depth,
               std::map<uint64_t, std::string>& calls) {
  std::map<uint64_t, const Entry*, std::greater<>> latest_first;
  for (const Entry& entry : entries) {
    if (const uint64_t serial = entry.serial) latest_first[serial] = &entry;
  }
  for (const auto& [serial, place] : latest_first) {
    const Entry& entry = *place;
    const uint64_t outcome = entry.outcome, time = entry.time, peer = entry.awaited;
    if (outcome && !depth) continue;
    const uint64_t awaited = !outcome || peer & Entry::kLost ? peer % Entry::kLost : 0;
    const uint64_t number = entry.number;
    const std::string text = call_text(entry);
    if (text.empty() || entry.serial != serial) continue;
    const uint64_t milliseconds = time ? (std::max(coarse_time(), time) - time) / 1'000'000 : 0;
    depth -= outcome != 0;
    calls[serial] = cat(R"({"number":)", numbered ? cat(number - 1) : "null", R"(,"call":")", text,
                        R"(","state":")", state_name(outcome), R"(","milliseconds":)", milliseconds,
                        R"(,"awaited":)", awaited ? cat(awaited - 1) : "null", "}");
  }
}

std::string joined(const std::map<uint64_t, std::string>& items) {
  std::string text;
  for (const auto& [order, item] : items) text += (text.empty() ? "" : ",") + item;
  return "[" + text + "]";
}

// A JSON string, or null.
std::string name_text(const CommRecord& comm) {
  std::string bytes;
  const uint64_t size = std::min<uint64_t>(comm.name_size, COMMLIB_MAX_NAME);
  for (size_t at = comm.listed_members(); at < CommRecord::kWords && bytes.size() < size; ++at) {
    bytes += bytes_of(uint64_t{comm.words[at]});
  }
  if (bytes.empty()) return "null";
  return cat(std::quoted(printable(bytes.substr(0, size), size)));
}

// How much a communicator matters to whoever looks for the cause of a stall.
struct Relevance {
  bool is_busy = false;  // a call runs, or has failed
  uint64_t last_used = 0;

  explicit Relevance(const CommRecord& comm) {
    for (const auto entries : {std::span<const Entry>(comm.collectives), {comm.messages}}) {
      for (const Entry& entry : entries) {
        if (!entry.serial) continue;
        is_busy |= !entry.outcome || entry.outcome - 1 > COMMLIB_MISMATCH;
        last_used = std::max<uint64_t>(last_used, entry.time);
      }
    }
  }
  auto operator<=>(const Relevance&) const = default;
};

std::string comm_text(const CommRecord& comm, bool open, size_t depth) {
  std::map<uint64_t, std::string> calls, members;
  add_calls(comm.collectives, true, depth, calls);
  add_calls(comm.messages, false, depth, calls);
  const uint64_t size = comm.size, global_rank = comm.global_rank;
  for (size_t r = 0; r < comm.listed_members(); ++r) members[r] = cat(uint64_t{comm.words[r]});
  return cat(R"({"job":")", job_name(comm.job), R"(","id":")", std::hex, uint64_t{comm.id},
             std::dec, R"(","split":)", comm.parent ? "true" : "false", R"(,"open":)",
             open ? "true" : "false", R"(,"pid":)", uint64_t{comm.pid}, R"(,"member":)",
             uint64_t{comm.member}, R"(,"rank":)", uint64_t{comm.rank}, R"(,"size":)", size,
             R"(,"members":)", members.empty() ? "null" : joined(members), R"(,"name":)",
             name_text(comm), R"(,"global_rank":)", global_rank ? cat(global_rank - 1) : "null",
             R"(,"calls":)", joined(calls), "}");
}

std::vector<const CommRecord*> in_use(const Layout& layout) {
  std::vector<const CommRecord*> comms;
  for (const CommRecord& comm : layout.comms) {
    if (comm.state == CommRecord::kFree) break;  // they are taken in order
    comms.push_back(&comm);
  }
  return comms;
}

std::string describe_all(const std::vector<const CommRecord*>& comms, const Selection& selection) {
  std::multimap<Relevance, const CommRecord*, std::greater<>> most_relevant_first;
  for (const CommRecord* comm : comms) most_relevant_first.emplace(Relevance(*comm), comm);
  std::map<uint64_t, std::string> texts;
  size_t used = 2, idle = 0;
  for (const auto& [relevance, comm] : most_relevant_first) {
    const uint64_t stamp = comm->stamp, state = comm->state;
    const bool open = state == CommRecord::kOpen;
    if (const auto& member = selection.member) {
      if (!open || comm->job != member->first || comm->member != uint64_t(member->second)) continue;
    } else if (!open && state != CommRecord::kClosed) {
      continue;
    }
    if (!relevance.is_busy && ++idle > selection.most_idle) break;
    std::string text = comm_text(*comm, open, selection.depth);
    if ((used += text.size() + 1) > selection.room) break;
    if (comm->stamp == stamp) texts[stamp] = std::move(text);
  }
  return joined(texts);
}

}  // namespace

std::string describe(const Selection& selection) {
  std::vector<const CommRecord*> comms = in_use(current());
  const auto spares = overflow();
  for (const auto& spare : spares) comms.push_back(spare.get());
  return describe_all(comms, selection);
}

std::string describe(std::span<const std::byte> copy) {
  const auto layout = std::make_unique<Layout>();
  std::memcpy(static_cast<void*>(layout.get()), copy.data(), std::min(copy.size(), sizeof(Layout)));
  const uint64_t format = layout->format;
  if (copy.size() < sizeof(Layout) || (format && format >> 32 != kMagic >> 32)) {
    throw Error{COMMLIB_BAD_VALUE, "this is no flight record"};
  }
  if (format && format != kMagic + kVersion) {
    throw Error{COMMLIB_BAD_VALUE, cat("the flight record has version ", format - kMagic,
                                       ", but this commlib reads version ", kVersion)};
  }
  return describe_all(in_use(*layout), {});
}

}  // namespace commlib::record
