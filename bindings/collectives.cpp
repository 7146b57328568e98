#include "collectives.h"

#include "arguments.h"
#include "entry.h"

namespace commlib::python {
namespace {

const int64_t* read_splits(Communicator& comm, PendingCall& pending, H given) {
  return to_splits(given, commlib_size(comm.get()), "splits", pending.splits);
}

void read_out_splits(Communicator& comm, PendingCall& pending, H given) {
  pending.options.out_splits =
      to_splits(given, commlib_size(comm.get()), "out_splits", pending.out_splits);
}

auto allreduce(Communicator& c, PendingCall& p, H x, H op, H out) {
  p.borrow(x, out);
  return [&, op = to_op(op)] {
    return commlib_allreduce(c.get(), p.in.get(), p.output(), op, &p.options);
  };
}

auto reduce(Communicator& c, PendingCall& p, H x, H op, H root_rank, H out) {
  const int root = to_int(root_rank, "root");
  p.borrow(x, root == c.rank() ? out : nb::none());
  return [&, root, op = to_op(op)] {
    return commlib_reduce(c.get(), p.in.get(), p.output(), op, root, &p.options);
  };
}

auto reduce_scatter(Communicator& c, PendingCall& p, H x, H op, H splits, H out) {
  p.borrow(x, out);
  p.options.splits = read_splits(c, p, splits);
  return [&, op = to_op(op)] {
    return commlib_reduce_scatter(c.get(), p.in.get(), p.output(), op, &p.options);
  };
}

auto scan(Communicator& c, PendingCall& p, H x, H op, H exclusive, H out) {
  p.borrow(x, out);
  const int excludes = PyObject_IsTrue(exclusive.ptr());
  if (excludes < 0) throw nb::python_error();
  return [&, excludes, op = to_op(op)] {
    return commlib_scan(c.get(), p.in.get(), p.output(), op, excludes, &p.options);
  };
}

auto broadcast(Communicator& c, PendingCall& p, H x, H root_rank) {
  const int root = to_int(root_rank, "root");
  p.borrow(x, nb::none());
  if (p.in.is_mutable()) {
    if (root != c.rank() && !p.in.make_writable()) p.in.borrow(x, "x", true);
    p.in_place = true;
    p.value = nb::borrow(x);
  } else if (nb::hasattr(x, "assign")) {
    p.variable = nb::borrow(x);
  }
  return [&, root] { return commlib_broadcast(c.get(), p.in.get(), p.output(), root, &p.options); };
}

auto allgather(Communicator& c, PendingCall& p, H x, H out, H out_splits) {
  p.borrow(x, out);
  read_out_splits(c, p, out_splits);
  return [&] { return commlib_allgather(c.get(), p.in.get(), p.output(), &p.options); };
}

auto gather(Communicator& c, PendingCall& p, H x, H root_rank, H out, H out_splits) {
  const int root = to_int(root_rank, "root");
  p.borrow(x, root == c.rank() ? out : nb::none());
  if (root == c.rank()) read_out_splits(c, p, out_splits);
  return [&, root] { return commlib_gather(c.get(), p.in.get(), p.output(), root, &p.options); };
}

auto scatter(Communicator& c, PendingCall& p, H x, H root_rank, H splits, H out) {
  const int root = to_int(root_rank, "root");
  p.options.splits = read_splits(c, p, splits);
  if (!x.is_none()) {
    p.borrow(x, out);
  } else if (!out.is_none()) {
    p.out.borrow(p.value = nb::borrow(out), "out", true);
  }
  return [&, root] { return commlib_scatter(c.get(), p.in.get(), p.output(), root, &p.options); };
}

auto alltoall(Communicator& c, PendingCall& p, H x, H splits, H out, H out_splits) {
  p.borrow(x, out);
  const int64_t* rows = read_splits(c, p, splits);
  read_out_splits(c, p, out_splits);
  return [&, rows] {
    return commlib_alltoall(c.get(), p.in.get(), p.output(), rows, nullptr, &p.options);
  };
}

auto barrier(Communicator& c, PendingCall& p) {
  return [&] { return commlib_barrier(c.get(), &p.options); };
}

}  // namespace

void bind_collectives(nb::handle type) {
  const Parameter x = {"x"};
  const Parameter op = {"op", nb::borrow(op_name(COMMLIB_SUM))};
  const Parameter root = {"root", nb::int_(0), true};
  const Parameter out = {"out", nb::none(), true};
  const Parameter splits = {"splits", nb::none(), true};
  const Parameter out_splits = {"out_splits", nb::none(), true};
  const Parameter exclusive = {"exclusive", nb::bool_(false), true};
  define<allreduce>(type, "allreduce", {x, op, out}, docs::kAllreduce);
  define<reduce>(type, "reduce", {x, op, root, out}, docs::kReduce);
  define<reduce_scatter>(type, "reduce_scatter", {x, op, splits, out}, docs::kReduceScatter);
  define<scan, true, false>(type, "scan", {x, op, exclusive, out}, docs::kScan);
  define<broadcast>(type, "broadcast", {x, root}, docs::kBroadcast);
  define<allgather>(type, "allgather", {x, out, out_splits}, docs::kAllgather);
  define<gather>(type, "gather", {x, root, out, out_splits}, docs::kGather);
  define<scatter>(type, "scatter", {x, root, splits, out}, docs::kScatter);
  define<alltoall>(type, "alltoall", {x, splits, out, out_splits}, docs::kAlltoall);
  define<barrier, true, false>(type, "barrier", {}, docs::kBarrier);
}

}  // namespace commlib::python
