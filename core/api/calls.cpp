// Collectives and messages.
#include "api/handles.h"
#include "base/text.h"

namespace commlib {
namespace {

struct Arguments {
  Kind kind;
  const commlib_tensor* in = nullptr;
  const commlib_tensor* out = nullptr;
  int op = COMMLIB_SUM;
  int root = 0;
  int tag = 0;
  const int64_t* splits = nullptr;
  int64_t* received = nullptr;
};

// As `guarded`, for a call that is part of the communicator's sequence. Code that throws an Error
// has already counted the collective. Any other exception, such as a lack of memory or of threads,
// may come before that. This rank's next call would then be matched with the others' current one,
// so it breaks the communicator.
template <class Body>
commlib_status in_sequence(commlib_comm* comm, Body body) {
  return guarded([&] {
    try {
      body();
    } catch (const std::exception&) {
      usable(comm).engine().abort(current_error());
      throw;
    }
  });
}

// The tensor that names the call's device, if any does.
const commlib_tensor* on_device(const Arguments& arguments) {
  const bool takes_out = arguments.kind == Kind::kRecv || arguments.kind == Kind::kScatter;
  if (arguments.in && device_of(*arguments.in) > 0) return arguments.in;
  return takes_out && arguments.out && device_of(*arguments.out) > 0 ? arguments.out : nullptr;
}

void attach_device(Operation& operation, int device, Communicator& communicator) {
  const Group& group = communicator.group();
  const bool needs_out = !operation.out && operation.has_result(group.rank);
  const auto result = needs_out ? operation.known_result(group.rank, group.size) : std::nullopt;
  device_plugin();  // its error says more than an allocator's would
  // First, because the caller's stream may still be using what its allocator hands out.
  void* data = result ? allocate_result(operation.options, *result, device) : nullptr;
  communicator.devices().attach(operation, device, operation.options.stream);
  communicator.devices().note_submission(operation);
  if (result) operation.out.assign_remote(data, *result, *operation.device);
}

// A collective with a bad argument keeps its error, and goes on to tell the other ranks.
void fill(Operation& operation, const Arguments& arguments, const commlib_options& options,
          Communicator& communicator) {
  const Group& group = communicator.group();
  operation.options = Options(options);
  if (options.is_private) operation.options.is_private = !group.all_near() && group.size > 1;
  operation.op = arguments.op;
  operation.root = arguments.root;
  operation.tag = arguments.tag;
  operation.received = arguments.received;
  if (const int64_t* rows = arguments.splits ? arguments.splits : options.splits) {
    operation.splits.assign(rows, rows + group.size);
  }
  if (const int64_t* rows = options.out_splits; rows && operation.has_result(group.rank)) {
    operation.out_splits.assign(rows, rows + group.size);
  }
  try {
    operation.bind(arguments.in, arguments.out, group.rank, group.size);
    if (const auto* tensor = on_device(arguments)) {
      if (operation.options.agree_only) {
        throw Error{COMMLIB_BAD_VALUE, "with agree_only, describe tensors as the host's"};
      }
      attach_device(operation, tensor->device_id, communicator);
    }
  } catch (const Error& error) {
    if (!operation.is_collective()) throw;
    operation.error = error;
  }
}

// Unreadable options are a bad argument like any other. Those of another version go to `copy`.
const commlib_options& read_options(commlib_comm* comm, const commlib_options* given, Kind kind,
                                    commlib_options& copy) {
  try {
    const bool is_current = given && given->struct_size == sizeof copy && !given->reserved;
    const commlib_options& options = is_current ? * given : copy = read_sized(given);
    if (options.request && kind == Kind::kSplit) {
      throw Error{COMMLIB_BAD_VALUE, "split cannot be non-blocking"};
    }
    if (options.agree_only && !has_plan(kind)) {
      throw Error{COMMLIB_BAD_VALUE,
                  "agree_only is for the collectives that move a tensor, except scan"};
    }
    if (options.out_splits && !has_uneven_rows(kind)) {
      throw Error{COMMLIB_BAD_VALUE, "out_splits is for allgather, gather and alltoall"};
    }
    if (options.splits && !divides_rows(kind)) {
      throw Error{COMMLIB_BAD_VALUE, "commlib_options.splits is for scatter and reduce_scatter"};
    }
    if (!(options.timeout >= 0)) throw Error{COMMLIB_BAD_VALUE, "timeout must not be negative"};
    return options;
  } catch (const Error& error) {
    if (is_collective(kind)) commlib_reject(comm, error.message.c_str(), 0);
    throw;
  }
}

commlib_status submit(commlib_comm* comm, const Arguments& arguments,
                      const commlib_options* given) {
  return in_sequence(comm, [&] {
    Communicator& communicator = usable(comm);
    commlib_options copy;
    const commlib_options& options = read_options(comm, given, arguments.kind, copy);
    // A call on a device outlives even a blocking caller's wait.
    if (!options.request && !on_device(arguments)) {
      Operation operation(arguments.kind);
      fill(operation, arguments, options, communicator);
      communicator.engine().run(operation, {options.before_waiting, options.waiting_context});
      if (operation.error) throw std::move(operation.error);
      if (operation.device) operation.device->hand_over(options.stream, operation.options);
      return;
    }
    if (options.request) *options.request = nullptr;
    std::unique_ptr<commlib_request, decltype(&commlib_request_free)> request(
        new commlib_request(arguments.kind), commlib_request_free);
    request->communicator = comm->communicator;
    fill(*request, arguments, options, communicator);
    const bool waits_next = options.waits_next || !options.request;
    if (request->error) {
      const Error error = request->error;
      communicator.engine().post(*request, waits_next);
      throw error;
    }
    communicator.engine().post(*request, waits_next);
    if (options.request) {
      *options.request = request.release();
    } else {
      if (options.before_waiting) options.before_waiting(options.waiting_context);
      await(*request, kForever, options.stream);
    }
  });
}

const commlib_options& read_blocking_options(commlib_comm* comm, const commlib_options* given,
                                             const char* call, commlib_options& copy) {
  const commlib_options& options = read_options(comm, given, Kind::kRecv, copy);
  if (options.request) throw Error{COMMLIB_BAD_VALUE, cat(call, " cannot be non-blocking")};
  return options;
}

// The send is a request, which goes on while the receive runs.
void send_and_receive(Communicator& communicator, const Arguments& sent, const Arguments& received,
                      const commlib_options& options) {
  const PostedOperation::Owner send(new PostedOperation(Kind::kSend));
  Operation receive(Kind::kRecv);
  fill(*send, sent, options, communicator);
  fill(receive, received, options, communicator);
  if (send->in.overlaps(receive.out)) send->move_input_aside();
  BeforeWaiting callback = {options.before_waiting, options.waiting_context};
  const auto run_once = [](void* pending) {
    const auto [run, context] = std::exchange(*static_cast<BeforeWaiting*>(pending), {});
    if (run) run(context);
  };
  Engine& engine = communicator.engine();
  engine.post(*send, send->in.bytes() > thresholds::kBufferedSend);
  try {
    engine.run(receive, {run_once, &callback});
  } catch (...) {
    // The caller is about to have its tensor back.
    engine.abort(current_error());
    engine.wait(*send, send->done, kForever);
    throw;
  }
  if (!send->done) {
    run_once(&callback);
    engine.wait(*send, send->done, kForever);
  }
  if (send->error) throw send->error;
  if (receive.error) throw std::move(receive.error);
}

}  // namespace
}  // namespace commlib

using namespace commlib;

commlib_status commlib_allreduce(commlib_comm* comm, const commlib_tensor* in,
                                 const commlib_tensor* out, int32_t op,
                                 const commlib_options* options) {
  return submit(comm, {Kind::kAllreduce, in, out, op}, options);
}

commlib_status commlib_reduce(commlib_comm* comm, const commlib_tensor* in,
                              const commlib_tensor* out, int32_t op, int32_t root,
                              const commlib_options* options) {
  return submit(comm, {Kind::kReduce, in, out, op, root}, options);
}

commlib_status commlib_reduce_scatter(commlib_comm* comm, const commlib_tensor* in,
                                      const commlib_tensor* out, int32_t op,
                                      const commlib_options* options) {
  return submit(comm, {Kind::kReduceScatter, in, out, op}, options);
}

commlib_status commlib_scan(commlib_comm* comm, const commlib_tensor* in, const commlib_tensor* out,
                            int32_t op, int exclusive, const commlib_options* options) {
  return submit(comm, {exclusive ? Kind::kExclusiveScan : Kind::kScan, in, out, op}, options);
}

commlib_status commlib_broadcast(commlib_comm* comm, const commlib_tensor* in,
                                 const commlib_tensor* out, int32_t root,
                                 const commlib_options* options) {
  return submit(comm, {.kind = Kind::kBroadcast, .in = in, .out = out, .root = root}, options);
}

commlib_status commlib_allgather(commlib_comm* comm, const commlib_tensor* in,
                                 const commlib_tensor* out, const commlib_options* options) {
  return submit(comm, {Kind::kAllgather, in, out}, options);
}

commlib_status commlib_gather(commlib_comm* comm, const commlib_tensor* in,
                              const commlib_tensor* out, int32_t root,
                              const commlib_options* options) {
  return submit(comm, {.kind = Kind::kGather, .in = in, .out = out, .root = root}, options);
}

commlib_status commlib_scatter(commlib_comm* comm, const commlib_tensor* in,
                               const commlib_tensor* out, int32_t root,
                               const commlib_options* options) {
  return submit(comm, {.kind = Kind::kScatter, .in = in, .out = out, .root = root}, options);
}

commlib_status commlib_alltoall(commlib_comm* comm, const commlib_tensor* in,
                                const commlib_tensor* out, const int64_t* splits, int64_t* received,
                                const commlib_options* options) {
  return submit(
      comm, {.kind = Kind::kAlltoall, .in = in, .out = out, .splits = splits, .received = received},
      options);
}

commlib_status commlib_barrier(commlib_comm* comm, const commlib_options* options) {
  return submit(comm, {Kind::kBarrier}, options);
}

commlib_status commlib_send(commlib_comm* comm, const commlib_tensor* in, int32_t dst, int32_t tag,
                            const commlib_options* options) {
  return submit(comm, {.kind = Kind::kSend, .in = in, .root = dst, .tag = tag}, options);
}

commlib_status commlib_recv(commlib_comm* comm, const commlib_tensor* out, int32_t src, int32_t tag,
                            const commlib_options* options) {
  return submit(comm, {.kind = Kind::kRecv, .out = out, .root = src, .tag = tag}, options);
}

commlib_status commlib_sendrecv(commlib_comm* comm, const commlib_tensor* in, int32_t dst,
                                const commlib_tensor* out, int32_t src, int32_t tag,
                                const commlib_options* given) {
  const Arguments sent = {.kind = Kind::kSend, .in = in, .root = dst, .tag = tag};
  const Arguments received = {.kind = Kind::kRecv, .out = out, .root = src, .tag = tag};
  const bool sends = dst != COMMLIB_NO_RANK, receives = src != COMMLIB_NO_RANK;
  const commlib_status status = in_sequence(comm, [&] {
    Communicator& communicator = usable(comm);
    commlib_options copy;
    const commlib_options& options = read_blocking_options(comm, given, "sendrecv", copy);
    if ((sends && on_device(sent)) || (receives && on_device(received))) {
      throw Error{COMMLIB_BAD_TYPE,
                  "sendrecv is for the CPU: on a device, use commlib_start_batch"};
    }
    if (sends && receives) send_and_receive(communicator, sent, received, options);
  });
  return status != COMMLIB_OK || sends == receives ? status
                                                   : submit(comm, sends ? sent : received, given);
}

commlib_status commlib_probe(commlib_comm* comm, int32_t src, int32_t tag, double timeout,
                             commlib_message* message, const commlib_options* given) {
  Operation probe(Kind::kProbe);
  const commlib_status status = in_sequence(comm, [&] {
    if (!message) throw Error{COMMLIB_BAD_VALUE, "message must not be NULL"};
    Communicator& communicator = usable(comm);
    commlib_options copy;
    const commlib_options& options = read_blocking_options(comm, given, "probe", copy);
    fill(probe, {.kind = Kind::kProbe, .root = src, .tag = tag}, options, communicator);
    communicator.engine().run(probe, {options.before_waiting, options.waiting_context},
                              timeout >= 0 ? timeout : kForever);
    if (probe.error && probe.error.status != COMMLIB_CANCELLED) throw std::move(probe.error);
  });
  if (status != COMMLIB_OK) return status;
  // Not by an exception, which would take ten times as long as the probe.
  if (probe.error) return set_last_error({COMMLIB_PENDING, "no message came"});
  const Shape& shape = probe.out.shape();
  message->src = probe.root;
  message->tag = probe.tag;
  message->dtype = shape.dtype;
  message->ndim = shape.ndim;
  std::ranges::copy(shape.dims, message->shape);
  return COMMLIB_OK;
}

commlib_status commlib_reject(commlib_comm* comm, const char* reason, int wait) {
  return in_sequence(comm, [&] {
    Communicator& communicator = usable(comm);
    const Error error = {COMMLIB_BAD_VALUE, reason ? reason : "no reason given"};
    const PostedOperation::Owner operation(new PostedOperation(Kind::kRejected));
    operation->error = error;
    if (wait) {
      communicator.engine().run(*operation);
    } else {
      communicator.engine().post(*operation);
    }
    throw error;
  });
}

commlib_status commlib_call_roll(commlib_comm* comm, int32_t* ranks, int32_t* count) {
  return guarded([&] {
    if (!ranks || !count) throw Error{COMMLIB_BAD_VALUE, "ranks and count must not be NULL"};
    *count = static_cast<int32_t>(
        std::ranges::copy(usable(comm).engine().probe_progress(), ranks).out - ranks);
  });
}

commlib_status commlib_split(commlib_comm* comm, int64_t color, int64_t key, commlib_comm** group,
                             const commlib_options* options) {
  if (!group) return commlib_reject(comm, "split needs a place for the group", 1);
  *group = nullptr;
  return in_sequence(comm, [&] {
    commlib_options copy;
    read_options(comm, options, Kind::kSplit, copy);
    if (auto made = usable(comm).split(color, key)) *group = new commlib_comm{std::move(made)};
  });
}

commlib_status commlib_require_last(commlib_comm* comm) {
  return guarded([&] { usable(comm).engine().require_last(); });
}

commlib_status commlib_start_batch(commlib_comm* comm) {
  return guarded([&] { usable(comm).devices().set_batching(true); });
}

commlib_status commlib_end_batch(commlib_comm* comm) {
  return guarded([&] { usable(comm).devices().set_batching(false); });
}

commlib_status commlib_await_device(commlib_comm* comm, double timeout) {
  return guarded([&] { usable(comm).engine().await_device(timeout >= 0 ? timeout : kForever); });
}

commlib_status commlib_break(commlib_comm* comm, const char* reason) {
  return guarded([&] { usable(comm).engine().abort({COMMLIB_FAILED, reason ? reason : ""}); });
}

commlib_status commlib_set_streams(commlib_comm* comm, int32_t streams) {
  return in_sequence(comm, [&] { usable(comm).set_streams(streams); });
}

commlib_status commlib_set_timeout(commlib_comm* comm, double timeout) {
  return guarded([&] {
    if (!(timeout > 0)) throw Error{COMMLIB_BAD_VALUE, "timeout must be positive"};
    usable(comm).engine().set_timeout(timeout);
  });
}
