#include "collectives/call.h"

#include "base/text.h"

namespace commlib {
namespace {

constexpr const char* kNames[] = {
    "allreduce", "reduce",  "reduce_scatter", "broadcast", "allgather",     "gather",   "scatter",
    "alltoall",  "barrier", "split",          "empty",     "set_streams",   "start-up", "a call",
    "send",      "recv",    "probe",          "scan",      "exclusive scan"};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void bad_value(const Parts&... parts) {
  throw Error{COMMLIB_BAD_VALUE, cat(parts...)};
}

void check_reduction(int op, int dtype) {
  if (op < 0 || op >= kOpCount) bad_value("op has the unknown value ", op);
  if (!is_numeric(dtype)) {
    throw Error{COMMLIB_BAD_TYPE, cat("x has the dtype ", find_dtype(dtype)->name,
                                      ", which can be moved but not reduced")};
  }
  if (is_bitwise(op) && !is_integral(dtype)) {
    throw Error{COMMLIB_BAD_TYPE, cat("op '", kOpNames[op], "' needs integers or bools, but x is ",
                                      kDtypes[dtype].name)};
  }
  if (op == COMMLIB_MEAN && is_integral(dtype)) {
    throw Error{COMMLIB_BAD_TYPE, cat("op 'mean' cannot give its result as ", kDtypes[dtype].name,
                                      ": convert x to floating point, or sum and divide")};
  }
  if ((op == COMMLIB_MIN || op == COMMLIB_MAX) && is_complex(dtype)) {
    throw Error{COMMLIB_BAD_TYPE, cat("op '", kOpNames[op], "' needs ordered values, but x is ",
                                      kDtypes[dtype].name)};
  }
}

void check_splits(const Splits& splits, const char* name, int64_t rows, const char* tensor) {
  __int128_t total = 0;
  for (const int64_t split : splits) {
    if (split < 0) bad_value(name, " must not be negative, but has ", split);
    total += split;
  }
  if (total != rows) bad_value(name, " must add up to the ", rows, " rows of ", tensor);
}

bool is_elementwise(Kind kind) {
  return kind == Kind::kAllreduce || kind == Kind::kReduce || kind == Kind::kBroadcast ||
         is_scan(kind);
}

void check_out(const Shape& out, const Shape& needed) {
  if (out != needed) throw wrong_out(out, needed);
}

}  // namespace

Error wrong_out(const Shape& out, const Shape& needed) {
  return {out.dtype == needed.dtype && out.device == needed.device ? COMMLIB_BAD_VALUE
                                                                   : COMMLIB_BAD_TYPE,
          cat("out is ", out.text(), ", but must be ", needed.text())};
}

bool Call::has_root() const {
  return kind == Kind::kReduce || kind == Kind::kBroadcast || kind == Kind::kGather ||
         kind == Kind::kScatter;
}

bool Call::has_result(int rank) const {
  if (kind == Kind::kReduce || kind == Kind::kGather) return rank == root;
  return has_plan(kind) || is_scan(kind) || kind == Kind::kRecv;
}

int64_t Call::share_of(int64_t rows, int ranks, int rank) const {
  return splits.empty() ? even_share(rows, ranks, rank) : splits[rank];
}

void Call::bind(const commlib_tensor* input, const commlib_tensor* output, int rank, int size) {
  if ((has_root() || !is_collective()) && (root < 0 || root >= size) && !awaits_any_source()) {
    bad_value(kind == Kind::kSend ? "dst"
              : is_receiving()    ? "src"
                                  : "root",
              " must be a rank from 0 to ", size - 1, ", not ", root);
  }
  if (tag == COMMLIB_LIBRARY_TAG) {
    if (kind == Kind::kProbe || awaits_any_source()) {
      bad_value("COMMLIB_LIBRARY_TAG is not for a probe, or a receive from any source");
    }
  } else if (tag == COMMLIB_ANY) {
    if (!is_receiving()) bad_value("the tag of a send cannot be ANY");
  } else if (tag < 0) {
    bad_value("tag must not be negative, but is ", tag);
  }
  if (kind == Kind::kBarrier || kind == Kind::kProbe) return;

  if (kind != Kind::kRecv && (kind != Kind::kScatter || rank == root)) {
    if (!input) throw Error{COMMLIB_BAD_TYPE, cat(name(), " needs a tensor x on rank ", rank)};
    in.assign(*input, "x");
  }
  const Shape& shape = in.shape();
  if (is_scan(kind) && op == COMMLIB_MEAN) bad_value("scan has no op 'mean': sum, and divide");
  if (has_op()) check_reduction(op, shape.dtype);
  if (in && shape.ndim == 0 &&
      (kind == Kind::kScatter || kind == Kind::kReduceScatter || kind == Kind::kAlltoall)) {
    bad_value("x has no dimensions, so ", name(), " cannot split it");
  }
  if (in && !splits.empty()) check_splits(splits, "splits", shape.rows(), "x");

  if (!has_result(rank)) return;
  if (!output) {
    if (!options.allocate) bad_value(name(), " needs out");
    return;
  }
  if (output == input && in.dense() && in) {
    out.assign_dense(in.dense(), shape);
    if (is_elementwise(kind)) return;
  } else {
    out.assign(*output, "out");
  }
  const bool only_read = kind == Kind::kBroadcast && rank == root && in.is_same(out);
  if (!only_read && out.overlaps_itself()) bad_value("out has elements that share memory");
  if (in && shape.device && out.shape().device && input->device_id != output->device_id) {
    bad_value("x is on cuda:", input->device_id, ", but out is on cuda:", output->device_id);
  }
  // Any other result's shape is checked in the agreement.
  if (is_elementwise(kind)) {
    check_out(out.shape(), shape);
  } else if (const auto known = known_result(rank, size)) {
    check_out(out.shape(), *known);
  } else if (!out_splits.empty()) {
    check_splits(out_splits, "out_splits", out.shape().rows(), "out");
    check_out(out.shape(), shape.with_rows(out.shape().rows()));
  }
}

std::optional<Shape> Call::known_result(int rank, int size) const {
  const Shape& shape = in.shape();
  if (is_elementwise(kind)) return shape;
  if (kind == Kind::kReduceScatter) return shape.with_rows(share_of(shape.rows(), size, rank));
  return {};
}

void Call::allocate_out(const Shape& shape) {
  if (shape.device) {
    out.assign_remote(device->reserve(shape), shape, *device);
  } else {
    out.assign_dense(allocate_result(options, shape, 0), shape);
  }
}

bool Call::output_spoils_input() const {
  return in.overlaps(out) && !(is_elementwise(kind) && in.is_same(out));
}

void Call::separate_input() {
  if (output_spoils_input()) move_input_aside();
}

void Call::move_input_aside() {
  std::byte* copy = scratch.reserve(in.bytes());
  in.read(0, in.bytes(), copy);
  in.assign_dense(copy, in.shape());
}

const char* Call::name() const { return kNames[static_cast<int>(kind)]; }

std::string Call::title() const {
  if (!is_collective() || kind == Kind::kConnect) return describe() + naming->suffix();
  return cat("collective #", number - 1, " (", describe(), ")", naming->suffix());
}

std::string Call::describe() const {
  if (error && error.status != COMMLIB_CANCELLED)
    return cat(name(), " with a bad argument: ", error.message);
  if (kind == Kind::kSetStreams) return cat(name(), "(", root, ")");
  std::string text = name();
  if (!is_collective()) {
    text += cat(
        kind == Kind::kSend ? "(dst=" : "(src=", awaits_any_source() ? "ANY" : cat(shown_root()),
        ", tag=", tag == COMMLIB_ANY ? "ANY" : cat(tag), ")");
  } else if (has_op() || has_root()) {
    text += cat("(", has_op() ? kOpNames[op] : "", has_op() && has_root() ? ", " : "",
                has_root() ? cat("root=", shown_root()) : "");
    for (size_t r = 0; divides_rows(kind) && r < splits.size(); ++r) {
      text += cat(r ? ", " : ", splits=[", splits[r], r + 1 < splits.size() ? "" : "]");
    }
    text += ")";
  }
  if (kind == Kind::kRecv && out) return cat(text, " ", out.shape().text());
  return in && kind != Kind::kSplit ? cat(text, " ", in.shape().text()) : text;
}

}  // namespace commlib
