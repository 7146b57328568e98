// commlib._core. Its stub, src/commlib/_core.pyi, is not generated: keep the two in step.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "arguments.h"
#include "codecs.h"
#include "collectives.h"
#include "communicator.h"
#include "completions.h"
#include "messages.h"
#include "numpy_layout.h"
#include "promotion.h"
#include "record.h"
#include "request.h"
#include "torch_calls.h"

namespace commlib::python {
namespace {

using namespace nb::literals;

// The C API gives both callbacks one context, which outlives `create` only for `interrupted`.
thread_local nb::handle current_allgather;

int allgather(void*, const void* mine, void* all, size_t bytes) {
  const nb::gil_scoped_acquire gil;
  try {
    auto* to = static_cast<char*>(all);
    for (const nb::handle each : current_allgather(nb::bytes(mine, bytes))) {
      const auto part = nb::cast<nb::bytes>(each);
      if (part.size() != bytes) raise(PyExc_ValueError, "a rank runs another version of commlib");
      to = static_cast<char*>(mempcpy(to, part.data(), bytes));
    }
    return 0;
  } catch (nb::python_error& error) {
    error.restore();
    return 1;
  }
}

// Python runs signal handlers only on its main thread, whose id is the context.
int interrupted(void* main_thread) {
  if (PyThread_get_thread_ident() != reinterpret_cast<unsigned long>(main_thread)) return 0;
  const nb::gil_scoped_acquire gil;
  return PyErr_CheckSignals();
}

// A communicator on its way to Communicator.__init__, so that Python can choose the class.
struct Handle {
  std::unique_ptr<commlib_comm, decltype(&commlib_destroy)> comm;
};

Handle create(int rank, int size, nb::handle exchange, const nb::bytes& secret,
              const std::string& address, const std::string& transport, const std::string& kernel,
              const std::string& host_id, double timeout, double stall_warning,
              double heartbeat_timeout, uint16_t first_port, uint16_t last_port, int streams,
              const std::string& thresholds, const std::string& zero_copy,
              const std::string& encryption, bool idle_receives) {
  learn_numpy_layout();
  use_launchers_record();
  start_log_forwarding();
  const nb::object main = nb::module_::import_("threading").attr("main_thread")();
  const commlib_config config = {
      .struct_size = sizeof config,
      .rank = rank,
      .size = size,
      .allgather = allgather,
      .interrupted = interrupted,
      .context = reinterpret_cast<void*>(nb::cast<unsigned long>(main.attr("ident"))),
      .secret = secret.data(),
      .secret_size = secret.size(),
      .transport = transport.c_str(),
      .kernel = kernel.c_str(),
      .address = address.c_str(),
      .host_id = host_id.c_str(),
      .timeout = timeout,
      .stall_warning = stall_warning,
      .log_level = COMMLIB_LOG_DEBUG,  // the logger decides, and its level may change
      .reserved = 0,
      .heartbeat_timeout = heartbeat_timeout,
      .first_port = first_port,
      .last_port = last_port,
      .streams = streams,
      .thresholds = thresholds.c_str(),
      .log = queue_log_record,
      .log_context = nullptr,
      .zero_copy = zero_copy.c_str(),
      .encryption = encryption.c_str(),
      .idle_receives = idle_receives};
  current_allgather = exchange;
  commlib_comm* comm = nullptr;
  PyThreadState* thread = PyEval_SaveThread();
  const commlib_status status = commlib_create(&config, &comm);
  PyEval_RestoreThread(thread);
  flush_log();
  Handle handle = {{comm, commlib_destroy}};
  check(status);
  const bool has_near_peers =
      std::string_view(commlib_transport(comm)).starts_with("shm") && size > 1;
  if (has_near_peers && zero_copy != "off") start_registering_arrays();
  return handle;
}

std::optional<Handle> split(Communicator& self, std::optional<int64_t> color, int64_t key) {
  commlib_comm* group = nullptr;
  self.check(self.without_gil([&] {
    return commlib_split(self.get(), color.value_or(COMMLIB_NO_COLOR), key, &group, nullptr);
  }));
  if (!group) return {};
  return Handle{{group, commlib_destroy}};
}

Handle subgroup(Communicator& self, const std::vector<int32_t>& ranks, const std::string& name,
                const std::vector<int32_t>& global_ranks, double timeout, double stall_warning) {
  if (global_ranks.size() != ranks.size()) raise(PyExc_ValueError, "each rank needs a global rank");
  const commlib_subgroup_config config = {.struct_size = sizeof config,
                                          .ranks = ranks.data(),
                                          .size = static_cast<int32_t>(ranks.size()),
                                          .reserved = 0,
                                          .name = name.c_str(),
                                          .global_ranks = global_ranks.data(),
                                          .timeout = timeout,
                                          .stall_warning = stall_warning};
  commlib_comm* group = nullptr;
  // A failure here does not break the parent.
  check(self.without_gil([&] { return commlib_subgroup(self.get(), &config, &group); }));
  return {{group, commlib_destroy}};
}

Handle shrink(Communicator& self) {
  commlib_comm* survivors = nullptr;
  const commlib_status status =
      self.without_gil([&] { return commlib_shrink(self.get(), &survivors, nullptr); });
  Handle handle = {{survivors, commlib_destroy}};
  self.check(status);
  return handle;
}

void confirm_death(Communicator& self, int32_t member) {
  check(self.without_gil([&] { return commlib_confirm_death(self.get(), member); }));
}

nb::tuple members(const Communicator& self) {
  const int32_t* first = commlib_members(self.get());
  return nb::tuple(nb::cast(std::vector(first, first + commlib_size(self.get()))));
}

void set_streams(Communicator& self, int32_t count) {
  self.check(self.without_gil([&] { return commlib_set_streams(self.get(), count); }));
}

nb::object empty(Communicator& self, const std::vector<int64_t>& shape, int dtype) {
  const commlib_tensor like = {
      nullptr, dtype, static_cast<int32_t>(shape.size()), shape.data(), nullptr, 0, 0, 0};
  void* data = nullptr;
  check(self.without_gil([&] { return commlib_empty(self.get(), &like, &data, nullptr); }));
  size_t bytes = commlib_dtype_size(dtype);
  for (const int64_t extent : shape) bytes *= extent;
  return wrap(nb::cast(Memory(data, bytes, data, commlib_free)), dtype, shape, 0);
}

std::vector<int32_t> absent(Communicator& self) {
  std::vector<int32_t> ranks(commlib_size(self.get()));
  int32_t count = 0;
  check(commlib_call_roll(self.get(), ranks.data(), &count));
  ranks.resize(count);
  return ranks;
}

template <auto Fuse>
void fuse(const std::vector<nb::handle>& parts, nb::handle buffer, double scale) {
  const bool unpacks = Fuse == commlib_unpack;
  Tensor whole;
  whole.borrow(buffer, "the buffer", !unpacks);
  std::vector<Tensor> held(parts.size());
  std::vector<commlib_tensor> described;
  for (size_t i = 0; i < parts.size(); ++i) {
    held[i].borrow(parts[i], "a part", unpacks);
    described.push_back(*held[i].get());
  }
  void* stream = whole.device().is_valid() ? stream_of(whole.device()) : nullptr;
  check(Fuse(described.data(), described.size(), whole.get(), scale, stream));
}

// Of two CUDA tensors: `x`, or a copy on its device if writing to `out` could change it.
nb::object apart_from(nb::handle x, nb::handle out) {
  Tensor source, target;
  source.borrow(x, "x", false);
  target.borrow(out, "out", true);
  if (!source.may_overlap(target)) return nb::borrow(x);
  Result copy;
  copy.device = source.device();
  if (!Result::allocate(&copy, source.get(), 0, source.label())) throw nb::python_error();
  void* const stream = stream_of(source.device());
  check(commlib_pack(source.get(), 1, copy.on_device.get(), 1,
                     stream == COMMLIB_NO_STREAM ? nullptr : stream));
  return copy.take(source.label());
}

template <auto Get>
auto property(const Communicator& self) {
  return Get(self.get());
}

}  // namespace
}  // namespace commlib::python

NB_MODULE(_core, module) {
  using namespace commlib::python;
  // Communicators may well be alive when the interpreter ends.
  nb::set_leak_warnings(false);

  bind_codecs(module);
  bind_memory(module);
  bind_record(module);
  nb::class_<Handle>(module, "Handle");
  bind_request(module);
  bind_completions(module);
  nb::class_<Communicator> type(module, "Communicator");
  bind_collectives(type);
  bind_messages(type, bind_wildcard(module));
  bind_torch_calls(module);
  module.attr("LIBRARY_TAG") = COMMLIB_LIBRARY_TAG;
  type.def("__init__",
           [](Communicator* self, Handle& handle) {
             if (!handle.comm) raise(PyExc_ValueError, "the handle has been used already");
             new (self) Communicator(handle.comm.release());
           })
      .def_prop_ro("rank", property<commlib_rank>, "This process's rank, from 0 to `size` - 1.")
      .def_prop_ro("size", property<commlib_size>, "The number of ranks.")
      .def_prop_ro("local_rank", property<commlib_local_rank>,
                   "This process's rank among those on its host.")
      .def_prop_ro("local_size", property<commlib_local_size>, "The number of ranks on this host.")
      .def_prop_ro("members", members, "For each rank, the rank that it got from `init`.")
      .def_prop_ro("job", property<commlib_job_name>, "The name that `commlib status` shows.")
      .def_prop_ro("transport", property<commlib_transport>,
                   "How data moves: 'shm', 'tcp', 'ucx', 'shm+tcp' or 'shm+ucx'.")
      .def_prop_ro("kernel", property<commlib_kernel>, "The vector kernels in use.")
      .def_prop_ro("_handle",
                   [](const Communicator& self) { return reinterpret_cast<uintptr_t>(self.get()); })
      .def_prop_ro("_callers", &Communicator::callers)
      .def("close", &Communicator::close,
           "Leave the group. Requests that are not done fail. Closing again does nothing.")
      .def("_set_timeout", [](Communicator& self,
                              double timeout) { check(commlib_set_timeout(self.get(), timeout)); })
      .def("_set_call_timeout", &Communicator::set_call_timeout, nb::arg().none())
      .def_prop_rw("_is_private", &Communicator::is_private, &Communicator::set_private)
      .def("_reject", &Communicator::reject, "reason"_a, "wait"_a = true)
      .def("_break", [](Communicator& self, const char* reason) { check(self.abort(reason)); })
      .def("_require_last", [](Communicator& self) { check(commlib_require_last(self.get())); })
      .def("_start_batch", [](Communicator& self) { check(commlib_start_batch(self.get())); })
      .def("_end_batch", [](Communicator& self) { check(commlib_end_batch(self.get())); })
      .def("_await_device", &Communicator::await_device, "timeout"_a = nb::none())
      .def("_absent", absent)
      .def("_split", split, "color"_a.none(), "key"_a)
      .def("_subgroup", subgroup)
      .def("_shrink", shrink)
      .def("_confirm_death", confirm_death)
      .def("_set_streams", set_streams)
      .def("_empty", empty);

  module.def("create", create, nb::kw_only(), "rank"_a, "size"_a, "allgather"_a, "secret"_a,
             "address"_a, "transport"_a, "kernel"_a, "host_id"_a, "timeout"_a, "stall_warning"_a,
             "heartbeat_timeout"_a, "first_port"_a, "last_port"_a, "streams"_a, "thresholds"_a = "",
             "zero_copy"_a = "auto", "encryption"_a = "auto", "idle_receives"_a = false);
  module.def("mapped_bytes", [] {
    uint64_t promoted = 0, used = 0;
    commlib_mapped_bytes(&promoted, &used);
    return nb::make_tuple(promoted, used);
  });
  module.def("apart_from", apart_from);
  module.def("pack", fuse<commlib_pack>, "parts"_a, "buffer"_a, "scale"_a = 1.0);
  module.def("unpack", fuse<commlib_unpack>, "parts"_a, "buffer"_a, "scale"_a = 1.0);
  module.def("stop_log_forwarding", stop_log_forwarding);
  module.def("version", commlib_version);
  module.def("check_plugin", [](const char* name) {
    const char* facts = nullptr;
    const bool works = commlib_check_plugin(name, &facts) == COMMLIB_OK;
    const auto text = [](const char* bytes) -> nb::object {
      return bytes ? nb::bytes(bytes).attr("decode")("utf-8", "replace") : nb::none();
    };
    return nb::make_tuple(text(facts), text(works ? nullptr : commlib_last_error()->message));
  });
  module.def("nccl_network", [](const char* encryption) -> nb::object {
    const char *name = nullptr, *description = nullptr;
    commlib_nccl_network(encryption, &name, &description);
    if (!name) return nb::none();
    return nb::make_tuple(name, description);
  });
  module.def("dtypes", [] {
    nb::list names;
    for (int i = 0; i <= COMMLIB_COMPLEX128; ++i) names.append(commlib_dtype_name(i));
    return names;
  });
  module.def("opaque_dtype", [](const char* name, size_t size) {
    int32_t dtype = 0;
    check(commlib_opaque_dtype(name, size, &dtype));
    return dtype;
  });
  module.def("kernels", [] {
    nb::list names;
    for (const char* const* name = commlib_kernels(); *name; ++name) names.append(*name);
    return names;
  });
  module.def("check_thresholds", [](const char* text) -> nb::object {
    if (commlib_check_thresholds(text) == COMMLIB_OK) return nb::none();
    return nb::str(commlib_last_error()->message);
  });
  module.def("thresholds", [] {
    nb::dict sizes;
    size_t bytes = 0;
    for (int i = 0; const char* name = commlib_threshold(i, &bytes); ++i) sizes[name] = bytes;
    return sizes;
  });
}
