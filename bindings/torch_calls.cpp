// Each call here must look to the other ranks just like its counterpart in
// commlib/torch_distributed/steps.py, since a rank whose tensors are declined here makes that one.
#include "torch_calls.h"

#include <algorithm>
#include <vector>

#include "torch_tensor.h"

namespace commlib::python {
namespace {

// PyTorch wraps most arguments in a list of one.
H only(H list) {
  const bool is_one = PyList_CheckExact(list.ptr()) && PyList_Size(list.ptr()) == 1;
  return is_one ? PyList_GetItem(list.ptr(), 0) : Py_None;
}

// One tensor, or a list of tensors that stand for their concatenation.
class Operand {
 public:
  Operand() {}

  // It must be contiguous, and not empty.
  bool read(H object) {
    if (!describe_torch(object, tensor_, shape_, strides_)) return false;
    held_ = nb::borrow(object);
    int64_t bytes = item();
    count_ = 1;
    for (int d = tensor_.ndim - 1; d >= 0; --d) {
      if (shape_[d] != 1 && strides_[d] != bytes) return false;
      bytes *= shape_[d];
      count_ *= shape_[d];
    }
    tensor_.strides = nullptr;
    return count_ > 0;
  }

  // There must be one part for each rank, with the dtype and number of elements of `like`.
  bool read_parts(H list, int size, const Operand& like) {
    if (!PyList_CheckExact(list.ptr()) || PyList_Size(list.ptr()) != size) return false;
    // Another thread may change the list once the GIL is released.
    nb::object tuple = nb::steal(PyList_AsTuple(list.ptr()));
    if (!tuple) throw nb::python_error();
    parts_.reserve(size);
    for (int r = 0; r < size; ++r) {
      if (!read(PyTuple_GetItem(tuple.ptr(), r)) || !holds(1, like)) return false;
      parts_.push_back(static_cast<char*>(tensor_.data));
    }
    held_ = std::move(tuple);
    strides_[0] = count_ * item();
    count_ *= size;
    tensor_.data = parts_.data();
    tensor_.strides = strides_;
    tensor_.flags = COMMLIB_TENSOR_PARTS;
    return true;
  }

  bool has_separate_parts() const {
    std::vector<char*> sorted = parts_;
    std::ranges::sort(sorted);
    const auto overlap = [&](char* a, char* b) { return b - a < strides_[0]; };
    return std::ranges::adjacent_find(sorted, overlap) == sorted.end();
  }

  bool holds(int64_t times, const Operand& other) const {
    return tensor_.dtype == other.tensor_.dtype && count_ == times * other.count_;
  }
  // The core has no mean of integers.
  bool can_reduce(int op) const {
    return op >= 0 && (op != COMMLIB_MEAN || tensor_.dtype >= COMMLIB_FLOAT16);
  }
  int64_t count() const { return count_; }
  int64_t rows() const { return tensor_.ndim ? shape_[0] : 1; }

  const commlib_tensor* as_vector() { return reshaped({count_}); }
  const commlib_tensor* as_rows(int64_t rows) { return reshaped({rows, count_ / rows}); }

 private:
  int64_t item() const { return static_cast<int64_t>(commlib_dtype_size(tensor_.dtype)); }

  const commlib_tensor* reshaped(std::initializer_list<int64_t> shape) {
    tensor_.ndim = static_cast<int32_t>(std::ranges::copy(shape, shape_).out - shape_);
    return &tensor_;
  }

  commlib_tensor tensor_;
  nb::object held_;
  int64_t count_ = 0;  // of elements
  std::vector<char*> parts_;
  int64_t shape_[COMMLIB_MAX_DIMS], strides_[COMMLIB_MAX_DIMS];
};

// Each method returns false, and has done nothing, if it declines its arguments. Otherwise it calls
// `on_start` unless that is None, and then makes the collective.
class TorchCalls {
 public:
  // `ops` has PyTorch's ReduceOp for each commlib_op.
  TorchCalls(H comm, H ops)
      : comm_(nb::cast<Communicator&>(comm)),
        owner_(nb::borrow(comm)),
        size_(commlib_size(comm_.get())) {
    learn_torch();
    for (const H op : ops) op_hashes_.push_back(nb::hash(op));
  }

  bool all_reduce(H xs, H, H opts, H on_start) {
    Operand x;
    const int op = op_of(opts);
    return x.read(only(xs)) && x.can_reduce(op) && run(on_start, [&](auto* options) {
             return commlib_allreduce(comm_.get(), x.as_vector(), x.as_vector(), op, options);
           });
  }

  bool broadcast(H xs, H, H opts, H on_start) {
    static const H name = PyUnicode_InternFromString("rootRank");
    int root = 0;
    if (!nb::try_cast(nb::getattr(opts, name), root)) return false;
    Operand x;
    return x.read(only(xs)) && run(on_start, [&](auto* options) {
             return commlib_broadcast(comm_.get(), x.as_vector(), x.as_vector(), root, options);
           });
  }

  bool all_gather_single(H target, H source, H, H on_start) {
    Operand out, x;
    return x.read(source) && out.read(target) && out.holds(size_, x) &&
           run(on_start, [&](auto* options) {
             return commlib_allgather(comm_.get(), x.as_rows(1), out.as_rows(size_), options);
           });
  }

  bool all_gather(H lists, H xs, H, H on_start) {
    Operand out, x;
    return x.read(only(xs)) && out.read_parts(only(lists), size_, x) && out.has_separate_parts() &&
           run(on_start, [&](commlib_options* options) {
             const std::vector<int64_t> counts(size_, x.count());
             options->out_splits = counts.data();
             return commlib_allgather(comm_.get(), x.as_vector(), out.as_vector(), options);
           });
  }

  bool reduce_scatter_single(H target, H source, H opts, H on_start) {
    Operand out, x;
    return out.read(target) && x.read(source) && x.holds(size_, out) &&
           reduce_rows(out, x, op_of(opts), on_start);
  }

  bool reduce_scatter(H outs, H lists, H opts, H on_start) {
    Operand out, x;
    return out.read(only(outs)) && x.read_parts(only(lists), size_, out) &&
           reduce_rows(out, x, op_of(opts), on_start);
  }

  // With even splits.
  bool all_to_all_single(H target, H source, H, H on_start) {
    Operand out, x;
    return out.read(target) && x.read(source) && out.holds(1, x) && x.rows() % size_ == 0 &&
           out.rows() % size_ == 0 && run(on_start, [&](commlib_options* options) {
             const std::vector<int64_t> counts(size_, x.count() / size_);
             options->out_splits = counts.data();
             return commlib_alltoall(comm_.get(), x.as_vector(), out.as_vector(), counts.data(),
                                     nullptr, options);
           });
  }

 private:
  // Negative if the core lacks it. A ReduceOp's hash tells its kind, and is the quickest to read.
  int op_of(H opts) const {
    static const H name = PyUnicode_InternFromString("reduceOp");
    const auto found = std::ranges::find(op_hashes_, nb::hash(nb::getattr(opts, name)));
    return found == op_hashes_.end() ? -1 : static_cast<int>(found - op_hashes_.begin());
  }

  bool reduce_rows(Operand& out, Operand& x, int op, H on_start) {
    return x.can_reduce(op) && run(on_start, [&](auto* options) {
             return commlib_reduce_scatter(comm_.get(), x.as_rows(size_), out.as_rows(1), op,
                                           options);
           });
  }

  template <class Call>
  bool run(H on_start, Call call) {
    if (!on_start.is_none()) on_start();
    commlib_options options = {};
    options.struct_size = sizeof options;
    comm_.check(comm_.without_gil_if_slow(options, [&] { return call(&options); }));
    return true;
  }

  Communicator& comm_;
  const nb::object owner_;
  const int size_;
  std::vector<Py_hash_t> op_hashes_;
};

}  // namespace

void bind_torch_calls(nb::module_& module) {
  nb::class_<TorchCalls> type(module, "TorchCalls");
  type.def(nb::init<H, H>());
  for (const auto& [name, method] : {std::pair{"all_reduce", &TorchCalls::all_reduce},
                                     {"broadcast", &TorchCalls::broadcast},
                                     {"all_gather_single", &TorchCalls::all_gather_single},
                                     {"all_gather", &TorchCalls::all_gather},
                                     {"reduce_scatter_single", &TorchCalls::reduce_scatter_single},
                                     {"reduce_scatter", &TorchCalls::reduce_scatter},
                                     {"all_to_all_single", &TorchCalls::all_to_all_single}}) {
    type.def(name, method, nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg().none());
  }
}

}  // namespace commlib::python
