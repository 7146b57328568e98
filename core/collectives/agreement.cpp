// A signature's `hash` covers all that the ranks must agree on, and is zero for a bad argument.
// Its other fields, and what precedes the tensor in the payload, depend on the collective:
//
//                        in                   out                   payload starts with
//   reductions           1 if it may overflow
//   allgather, gather    rows                 hash of out's shape
//   alltoall             rows; ~rows with     hash of out's shape   the splits, if any
//                        splits
//   scatter              hash of the splits   hash of out's shape   the root's ScatterHeader
//
// `out` is zero where the allocator provides it. With `out_splits`, it is a hash of those.
#include "collectives/agreement.h"

#include <cstring>

#include "base/bytes.h"
#include "base/hash.h"
#include "base/text.h"
#include "collectives/overflow.h"
#include "collectives/scan.h"

namespace commlib {
namespace {

// The extents follow, and then any splits.
struct ScatterHeader {
  static constexpr int8_t kOpaque = -1;

  uint32_t label;
  int8_t dtype, device, ndim;
  bool has_splits;

  size_t splits_offset() const { return sizeof *this + ndim * sizeof(int64_t); }
  size_t size(int ranks) const { return splits_offset() + has_splits * ranks * sizeof(int64_t); }
};

ScatterHeader scatter_header(const Call& call) {
  const Shape& shape = call.in.shape();
  return {call.options.label, shape.is_opaque() ? ScatterHeader::kOpaque : int8_t(shape.dtype),
          int8_t(shape.device), int8_t(shape.ndim), !call.splits.empty()};
}

// Whether the call's arguments say, before the agreement, what a back end would stage first.
bool knows_first_piece(const Call& call) {
  return has_plan(call.kind) && call.kind != Kind::kScatter && call.splits.empty();
}

int64_t shape_mark(const Shape& shape) { return static_cast<int64_t>(shape.hash() | 1); }

// Even, so that it cannot be taken for a shape's mark, and never zero.
int64_t splits_mark(int ranks, auto rows_from) {
  uint64_t hash = 1;
  for (int r = 0; r < ranks; ++r) hash = mix(hash, rows_from(r));
  return static_cast<int64_t>(hash << 2 | 2);
}

template <class T>
T load(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

}  // namespace

bool Agreement::contributes(const Call& call, int rank) const {
  return call.kind != Kind::kBroadcast || rank == call.root;
}

bool Agreement::can_prestage(const Call& call) const {
  return knows_first_piece(call) && !call.error && call.is_on_host() && !call.options.agree_only &&
         contributes(call, context_.rank);
}

Signature Agreement::propose(Call& call, unsigned offers) {
  if (call.error) {
    exchange_.prepare(0);
    return {};
  }
  const Shape& shape = call.in.shape();
  const bool moves = !call.options.agree_only;
  uint64_t hash = mix(mix(context_.group.id, call.number),
                      uint64_t(call.root) << 16 | moves << 15 | call.options.is_private << 14 |
                          call.op << 8 | static_cast<int>(call.kind));
  Signature signature = {.offers = offers};
  size_t lead = 0;
  if (has_uneven_rows(call.kind)) {
    hash = mix(hash, shape.hash(1));
    signature.in = call.splits.empty() ? shape.rows() : ~shape.rows();
    lead = call.splits.size() * sizeof(int64_t);
  } else if (call.kind != Kind::kScatter) {
    hash = mix(hash, shape.hash());
    for (const int64_t rows : call.splits) hash = mix(hash, rows);
  } else if (call.in) {
    lead = scatter_header(call).size(context_.size);
  } else if (!call.splits.empty()) {
    signature.in = splits_mark(context_.size, [&](int r) { return call.splits[r]; });
  }
  if (!call.out_splits.empty()) {
    signature.out = splits_mark(context_.size, [&](int r) { return call.out_splits[r]; });
  } else if (call.out && (has_uneven_rows(call.kind) || call.kind == Kind::kScatter)) {
    signature.out = shape_mark(call.out.shape());
  }
  signature.hash = hash >> 2 | 1;

  const bool gives = moves && call.is_on_host() && contributes(call, context_.rank);
  const size_t inline_bytes =
      gives && call.in.bytes() <= exchange_.inline_limit ? call.in.bytes() : 0;
  std::byte* payload = exchange_.prepare(lead + inline_bytes);
  if (lead && call.kind == Kind::kScatter) {
    const ScatterHeader header = scatter_header(call);
    std::memcpy(payload, &header, sizeof header);
    std::memcpy(payload + sizeof header, shape.dims.data(), shape.ndim * sizeof(int64_t));
    std::memcpy(payload + header.splits_offset(), call.splits.data(),
                lead - header.splits_offset());
  } else if (lead) {
    std::memcpy(payload, call.splits.data(), lead);
  }
  call.in.read(0, inline_bytes, payload + lead);
  if (gives && !inline_bytes && may_overflow_between_hosts(call, context_)) signature.in = 1;
  return signature;
}

bool Agreement::have_one_hash(const Call& call) const {
  const auto& records = exchange_.records;
  for (const Record& record : records) {
    if (call.error || record.signature.hash != records[0].signature.hash) return false;
  }
  return true;
}

bool Agreement::lacks_dtype(const Call& call) const {
  return call.kind == Kind::kScatter && shared_for_ != call.number && have_one_hash(call) &&
         load<ScatterHeader>(exchange_.records[call.root].payload.data()).dtype ==
             ScatterHeader::kOpaque;
}

// The root sends the size and the name, in as many pieces as that takes. A short one is the last.
Task Agreement::share_dtype(Call& call) {
  constexpr size_t kPiece = Exchange::extra_room(0);
  std::string mine, all;
  if (call.in) {
    const DtypeInfo& dtype = *find_dtype(call.in.shape().dtype);
    mine = std::string(bytes_of(uint64_t{dtype.size})) + dtype.name;
  }
  for (size_t got = kPiece; got == kPiece && all.size() <= kPiece + COMMLIB_MAX_DTYPE_NAME;) {
    const std::string piece = call.in ? mine.substr(all.size(), kPiece) : "";
    std::memcpy(exchange_.prepare(piece.size()), piece.data(), piece.size());
    co_await exchange_.run(call, {});
    const auto payload = exchange_.records[call.root].payload;
    all.append(reinterpret_cast<const char*>(payload.data()), got = payload.size());
  }
  if (all.size() <= sizeof(uint64_t)) throw Error{COMMLIB_FAILED, "a peer sent a damaged dtype"};
  shared_dtype_ = opaque_dtype(all.substr(sizeof(uint64_t)),
                               load<uint64_t>(reinterpret_cast<const std::byte*>(all.data())));
  shared_for_ = call.number;
}

bool Agreement::matches(Call& call) {
  if (!have_one_hash(call)) return false;
  const auto& records = exchange_.records;
  shape_ = call.in.shape();
  bool all_fit = true;
  if (call.kind == Kind::kScatter) {
    const std::byte* payload = records[call.root].payload.data();
    const auto header = load<ScatterHeader>(payload);
    call.options.label = header.label;
    shape_.dtype = header.dtype == ScatterHeader::kOpaque ? shared_dtype_ : header.dtype;
    shape_.device = header.device;
    std::memcpy(shape_.reset_dims(header.ndim), payload + sizeof header,
                header.ndim * sizeof(int64_t));
    int64_t mark = 0;  // of the root's splits, once another rank has passed any
    for (const Record& record : records) {
      if (!record.signature.in) continue;
      if (!mark) mark = splits_mark(context_.size, [&](int r) { return rows_for(call, r); });
      all_fit &= record.signature.in == mark;
    }
  } else if (!has_uneven_rows(call.kind)) {
    return true;
  }
  for (int r = 0; r < context_.size; ++r) {
    const int64_t mark = records[r].signature.out;
    if (!mark) continue;
    if (mark % 2 == 0) {
      const auto rows_from = [&](int from) { return rows_between(from, r, call.kind); };
      if (mark == splits_mark(context_.size, rows_from)) continue;
      if (r == context_.rank) split_error_ = first_wrong_split(call);
    } else {
      const Shape needed = result_shape(call, r);
      if (mark == shape_mark(needed)) continue;
      if (r == context_.rank) call.error = wrong_out(call.out.shape(), needed);
    }
    all_fit = false;
  }
  return all_fit;
}

std::string Agreement::first_wrong_split(const Call& call) const {
  for (int from = 0; from < context_.size; ++from) {
    const int64_t sent = rows_between(from, context_.rank, call.kind);
    if (sent == call.out_splits[from]) continue;
    return cat(", which expects ", call.out_splits[from], " from rank ", call.naming->of(from),
               " but is sent ", sent);
  }
  return {};
}

Task Agreement::explain(Call& call) {
  const std::string split_error = std::exchange(split_error_, {});
  const std::string whole = call.describe() + (call.options.is_private ? ", private" : "");
  const std::string mine = (whole + split_error).substr(0, Exchange::extra_room(0));
  std::memcpy(exchange_.prepare(mine.size()), mine.data(), mine.size());
  co_await exchange_.run(call, {});
  if (call.error) co_return;

  std::vector<std::pair<std::string, std::vector<int>>> rows;
  for (int r = 0; r < context_.size; ++r) {
    const auto payload = exchange_.records[r].payload;
    const std::string text(reinterpret_cast<const char*>(payload.data()), payload.size());
    auto row = std::ranges::find(rows, text, [](const auto& entry) { return entry.first; });
    if (row == rows.end()) row = rows.emplace(row, text, std::vector<int>());
    row->second.push_back(r);
  }
  size_t width = 0;
  for (const auto& row : rows) width = std::max(width, call.naming->format(row.second).size());
  std::string message =
      cat("the ranks disagree on collective #", call.number - 1, call.naming->suffix(), "\n");
  for (const auto& [text, ranks] : rows) {
    const std::string who = call.naming->format(ranks);
    message += cat("  ", who, std::string(width + 2 - who.size(), ' '), text, "\n");
  }
  if (rows.size() == 1 && whole.size() > mine.size()) {
    message += "The calls differ further on than this shows.\n";
  } else if (rows.size() == 1 && split_error.empty()) {
    message += "Only some use an external back end: are the tensors on one kind of device?\n";
  }
  call.error = {COMMLIB_MISMATCH,
                message + "No tensor was changed, and the communicator can still be used."};
}

int64_t Agreement::rows_between(int from, int to, Kind kind) const {
  const Record& record = exchange_.records[from];
  if (kind != Kind::kAlltoall) return record.signature.in;
  if (record.signature.in >= 0) return even_share(record.signature.in, context_.size, to);
  return load<int64_t>(record.payload.data() + to * sizeof(int64_t));
}

// In a scatter or a reduce_scatter.
int64_t Agreement::rows_for(const Call& call, int rank) const {
  if (call.kind != Kind::kScatter) return call.share_of(shape_.rows(), context_.size, rank);
  const std::byte* payload = exchange_.records[call.root].payload.data();
  const auto header = load<ScatterHeader>(payload);
  if (!header.has_splits) return even_share(shape_.rows(), context_.size, rank);
  return load<int64_t>(payload + header.splits_offset() + rank * sizeof(int64_t));
}

Shape Agreement::result_shape(const Call& call, int rank) const {
  if (divides_rows(call.kind)) return shape_.with_rows(rows_for(call, rank));
  if (!has_uneven_rows(call.kind)) return shape_;
  int64_t rows = 0;
  for (int r = 0; r < context_.size; ++r) rows += rows_between(r, rank, call.kind);
  return shape_.with_rows(rows);
}

// The part of `rank`'s payload that is its tensor.
std::span<const std::byte> Agreement::inline_data(const Call& call, int rank) const {
  const Record& record = exchange_.records[rank];
  if (call.kind == Kind::kScatter) {
    return record.payload.subspan(load<ScatterHeader>(record.payload.data()).size(context_.size));
  }
  const bool has_splits = call.kind == Kind::kAlltoall && record.signature.in < 0;
  return record.payload.subspan(has_splits ? context_.size * sizeof(int64_t) : 0);
}

bool Agreement::is_all_inline(const Call& call) const {
  const size_t row_bytes = shape_.row_bytes();
  for (int r = 0; r < context_.size; ++r) {
    if (call.is_from_root() && r != call.root) continue;
    const int64_t rows =
        has_uneven_rows(call.kind) ? exchange_.records[r].signature.in : shape_.rows();
    if (inline_data(call, r).size() != (rows < 0 ? ~rows : rows) * row_bytes) return false;
  }
  return true;
}

bool Agreement::finish_or_plan(Call& call) {
  if (!has_plan(call.kind) && !is_scan(call.kind) && call.kind != Kind::kSplit) return true;
  if (!call.out && call.has_result(context_.rank)) {
    call.allocate_out(result_shape(call, context_.rank));
  }
  if (int64_t* rows = call.options.agree_only) {
    for (int r = 0; r < context_.size && has_uneven_rows(call.kind); ++r) {
      rows[r] = rows_between(r, context_.rank, call.kind);
    }
    return true;
  }
  const bool is_inline = is_all_inline(call);
  // A whole small reduction needs no plan, and is the call whose latency matters most.
  if (!is_inline || call.kind > Kind::kReduce) make_plan(call);
  if (is_inline && call.out) finish(call);
  return is_inline;
}

void Agreement::make_plan(Call& call) {
  Plan& plan = context_.plan;
  const int size = context_.size, rank = context_.rank;
  const size_t row_bytes = shape_.row_bytes(), bytes = shape_.rows() * row_bytes;
  const auto lay_out = [&](std::vector<Part>& parts, auto size_of) {
    for (size_t r = 0, offset = 0; r < parts.size(); offset += parts[r++].size) {
      parts[r] = {offset, size_of(static_cast<int>(r))};
      plan.longest = std::max(plan.longest, parts[r].size);
    }
  };
  plan.longest = 0;
  switch (call.kind) {
    case Kind::kAllreduce:
    case Kind::kReduce:
      lay_out(plan.send, [&](int r) { return reduced_by(r, size, bytes).size; });
      plan.receive = plan.send;
      break;
    case Kind::kReduceScatter:
    case Kind::kScatter:
      lay_out(plan.send, [&](int r) { return rows_for(call, r) * row_bytes; });
      break;
    case Kind::kScan:
    case Kind::kExclusiveScan:
      break;
    case Kind::kAlltoall:
      lay_out(plan.send, [&](int r) { return rows_between(rank, r) * row_bytes; });
      lay_out(plan.receive, [&](int r) { return rows_between(r, rank) * row_bytes; });
      plan.in_input.assign(size, 0);
      plan.in_output.assign(size, 0);
      for (int from = 0; from < size; ++from) {
        if (call.received) call.received[from] = rows_between(from, rank);
        for (int to = 0; to < size; ++to) {
          const size_t part = rows_between(from, to) * row_bytes;
          plan.longest = std::max(plan.longest, part);
          if (to < rank) plan.in_input[from] += part;
          if (from < rank) plan.in_output[to] += part;
        }
      }
      break;
    case Kind::kBroadcast:
      lay_out(plan.receive, [&](int r) { return r == call.root ? bytes : 0; });
      break;
    case Kind::kSplit:
      lay_out(plan.receive, [&](int) { return bytes; });
      break;
    default:
      lay_out(plan.receive, [&](int r) { return exchange_.records[r].signature.in * row_bytes; });
  }
  plan.may_overflow = plan.has_offers = false;
  plan.prestaged = knows_first_piece(call);
  for (int r = 0; r < size; ++r) {
    const Signature& signature = exchange_.records[r].signature;
    const int64_t in = signature.in;
    plan.offers[r] = context_.group.is_near(r) ? signature.offers : 0;
    plan.has_offers |= plan.offers[r] != 0;
    if (call.is_reduction()) {
      plan.may_overflow |= in != 0;
    } else if (has_uneven_rows(call.kind)) {
      plan.prestaged &= in > 0 && in * row_bytes > exchange_.inline_limit;
    }
  }
}

void Agreement::finish(Call& call) {
  const Plan& plan = context_.plan;
  const int rank = context_.rank;
  if (call.has_op()) {
    const size_t count = !is_scan(call.kind) ? context_.size : rank + (call.kind == Kind::kScan);
    if (!count) return fill_identity(call.out, call.op, {0, call.out.bytes()});
    const size_t offset = call.kind == Kind::kReduceScatter ? plan.send[rank].offset : 0;
    const size_t bytes = call.out.bytes();
    for (int r = 0; r < context_.size; ++r) {
      context_.sources[r] = exchange_.records[r].payload.data() + offset;
    }
    std::byte* target = call.out.dense() ? call.out.dense() : context_.scratch.reserve(bytes);
    context_.reduce(call, {&target, 1}, {context_.sources.data(), count}, bytes);
    return call.out.write(0, bytes, target);
  }
  if (call.kind == Kind::kScatter) {
    const std::byte* mine = inline_data(call, call.root).data() + plan.send[rank].offset;
    return call.out.write(0, call.out.bytes(), mine);
  }
  // A root that broadcasts in place has its result, and its memory may well be read-only.
  if (call.kind == Kind::kBroadcast && rank == call.root && call.in.is_same(call.out)) return;
  for (int r = 0; r < context_.size; ++r) {
    int64_t skipped = 0;
    for (int to = 0; call.kind == Kind::kAlltoall && to < rank; ++to)
      skipped += rows_between(r, to);
    call.out.write(plan.receive[r].offset, plan.receive[r].size,
                   inline_data(call, r).data() + skipped * shape_.row_bytes());
  }
}

}  // namespace commlib
