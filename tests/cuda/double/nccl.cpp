// Communicators, blocking or not, with the habits of NCCL that can hang a program:
//
// - Start-up, the first use of each algorithm or peer, and destruction wait for the other ranks.
// - A launch waits while too many kernels are queued.
// - A device runs NCCL's kernels one at a time, in the order of their launch, which is all that
//   NCCL promises for several communicators.
// - A rank that aborts lets its peers' kernels end, without their data.
// - Ranks that differ in NCCL_HOSTID use the network plugin, if there is one.
#include <algorithm>
#include <future>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <thread>
#include <utility>

#include "nccl_kernel.h"

namespace {

constexpr int kMostQueued = 200;
// Calls on either side of it take different algorithms.
constexpr size_t kLargeCall = 64 << 10;

struct Group {
  int depth = 0;
  ncclComm* comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<NcclCall> calls;
  std::function<void()> task;  // in place of calls
};
thread_local Group group;

}  // namespace

struct ncclComm {
  int rank, size, device;
  bool blocking;
  std::shared_ptr<Mesh> data, setup;
  std::set<std::pair<int64_t, int>> connected;  // a kind of call, and a size or a peer
  std::vector<double> scales;                   // of the reductions that the plugin has made
  std::atomic<int> users = 0, queued = 0;
  std::atomic<bool> in_progress = false, waiting = false, freed = false;
  bool finalized = false, lacks_network = false;
};

namespace {

// Every entry point but the abort holds one.
struct Use {
  explicit Use(ncclComm* comm, bool any_time = false) : comm(comm) {
    require(comm && !comm->freed, "a communicator must not be used after it is freed");
    require(!comm->users++, "only one thread at a time may use a communicator");
    require(any_time || !comm->in_progress,
            "a communicator must report ncclSuccess before it is used again");
    ++knobs.threads_in_nccl;
  }
  ~Use() { --comm->users, --knobs.threads_in_nccl; }
  ncclComm* comm;
};

bool has_failed(ncclComm* comm) { return knobs.nccl_error || comm->data->failed; }

// Runs what may wait for other ranks.
ncclResult_t carry_out(ncclComm* comm, std::function<void()> task) {
  if (comm->blocking) {
    comm->waiting = true;
    task();
    comm->waiting = false;
    if (comm->lacks_network) return ncclInvalidUsage;
    return comm->data->aborted || has_failed(comm) ? ncclRemoteError : ncclSuccess;
  }
  require(knobs.nccl / 100 != 226, "non-blocking communicators can hang in NCCL 2.26");
  comm->in_progress = true;
  ++knobs.nccl_threads;
  std::thread([comm, task] { task(), comm->in_progress = false; }).detach();
  return ncclInProgress;
}

// Returns when each rank with a count has come here for as many connections.
void meet(ncclComm* comm, const std::vector<int>& counts) {
  while (knobs.nccl_stalls && !comm->setup->aborted) usleep(1000);
  // Twice, as the first round holds a rank up until all its peers have come.
  for (int round = 0; round < 2; ++round) {
    std::vector<Mesh::Traffic> greetings;
    for (const int count : counts) greetings.push_back({std::string(count, '!'), {}});
    for (Mesh::Traffic& each : greetings) each.incoming = each.outgoing;
    comm->setup->swap(greetings);
  }
}

void connect(ncclComm* comm, const std::vector<NcclCall>& calls) {
  std::vector<int> counts(comm->size);
  for (const NcclCall& call : calls) {
    if (call.is_message()) {
      counts[call.peer] += comm->connected.emplace(kMessage + !call.in, call.peer).second;
    } else if (comm->connected.emplace(call.signature.kind, call.bytes() >= kLargeCall).second) {
      for (int& count : counts) ++count;
    }
  }
  if (std::ranges::max(counts)) meet(comm, counts);
}

void launch(ncclComm* comm, cudaStream_t stream, const std::vector<NcclCall>& calls) {
  connect(comm, calls);
  while (comm->queued >= kMostQueued && !comm->data->aborted) usleep(1000);
  if (comm->data->aborted) return;
  static std::mutex mutex;
  static auto& last_kernels = *new std::map<int, std::shared_future<void>>;
  const std::lock_guard lock(mutex);
  const auto done = std::make_shared<std::promise<void>>();
  const auto before = std::exchange(last_kernels[comm->device], done->get_future().share());
  ++comm->queued, ++knobs.nccl_launches;
  knobs.last_count = calls.front().signature.count;
  knobs.launches_off_main += gettid() != getpid();
  enqueue(stream, [=] {
    if (before.valid()) before.wait();
    if (!comm->data->aborted) run_kernel(*comm->data, comm->rank, comm->size, calls);
    --comm->queued;
    done->set_value();
  });
}

ncclResult_t in_group(ncclComm* comm, auto add) {
  ncclGroupStart();
  require(!group.comm || group.comm == comm, "the double takes one communicator for each group");
  group.comm = comm;
  add();
  return ncclGroupEnd();
}

// `in_runs` and `out_runs` say how many times `count` this rank reads and writes.
ncclResult_t add(Signature signature, const void* in, int in_runs, void* out, int out_runs,
                 ncclComm* comm, cudaStream_t stream, int peer = -1) {
  NcclCall call = {signature, in_runs ? static_cast<const char*>(in) : nullptr,
                   out_runs ? static_cast<char*>(out) : nullptr, peer};
  const size_t in_bytes = in_runs * call.bytes(), out_bytes = out_runs * call.bytes();
  const size_t item = size_of(ncclDataType_t(signature.type));
  {
    const Use use(comm);
    require(!comm->finalized, "a finalised communicator takes no more calls");
    require(signature.count > 0, "the plugin leaves out empty calls");
    require(signature.root >= 0 && std::max<int>(signature.root, peer) < comm->size,
            "no such rank");
    require(device_of(stream) == comm->device, "the stream must be on the communicator's device");
    require((!in_runs || is_on_device(in, in_bytes, comm->device)) &&
                (!out_runs || is_on_device(out, out_bytes, comm->device)),
            "the buffers must lie in the memory of the communicator's device");
    require((uintptr_t(call.in) | uintptr_t(call.out)) % item == 0, "the buffers must be aligned");
    if (in_runs && out_runs && call.in < call.out + out_bytes && call.out < call.in + in_bytes) {
      const size_t mine = comm->rank * call.bytes();
      require(call.in + (in_runs > 1 ? mine : 0) == call.out + (out_runs > 1 ? mine : 0),
              "the buffers may overlap only as the in-place form prescribes");
    }
    if (signature.op >= ncclAvg) {
      call.scale =
          signature.op == ncclAvg ? 1.0 / comm->size : comm->scales.at(signature.op - ncclNumOps);
      ++knobs.scaled_sums;
    }
  }
  ++knobs.nccl_calls;
  return in_group(comm, [&] {
    require(group.calls.empty() || group.stream == stream,
            "the double takes one stream for each group");
    group.stream = stream;
    group.calls.push_back(call);
  });
}

void free_communicator(ncclComm* comm) {
  // The object is kept, to catch a later use.
  require(!comm->freed.exchange(true), "a communicator is freed once");
  --knobs.communicators;
}

void wait_for_all(ncclComm* comm) {
  while (comm->queued && !comm->data->aborted) usleep(1000);
  meet(comm, std::vector(comm->size, 1));
}

}  // namespace

extern "C" {

const char* ncclGetErrorString(ncclResult_t) { return "remote process exited or network error"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetVersion(int* version) {
  *version = static_cast<int>(knobs.nccl);
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "nccl-double-%x-%x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const char *blocking = std::getenv("NCCL_COMM_BLOCKING"), *host = std::getenv("NCCL_HOSTID");
  const std::string name = id.internal;
  ncclComm* const comm = *made = kept(new ncclComm{
      rank, size, current_device(), (blocking ? std::atoi(blocking) : config->blocking) != 0,
      std::make_shared<Mesh>(name, rank, size), std::make_shared<Mesh>(name + "+", rank, size)});
  const std::optional<const NetTable*> net = find_network(config->netName);
  comm->lacks_network = !net;
  knobs.communicators += net.has_value();
  std::string place = char(comm->device) + std::string(host ? host : "");
  place.resize(64);
  return in_group(comm, [&] {
    group.task = [=] {
      if (!net) return;
      comm->waiting = false;
      usleep(knobs.nccl_start_up_ms * 1000);
      comm->waiting = true;
      while (knobs.nccl_stalls && !comm->setup->aborted) usleep(1000);
      std::vector<Mesh::Traffic> places(size, {place, place});
      if (!comm->setup->connect_all() || !comm->data->connect_all()) return;
      if (!comm->setup->swap(places)) return;
      require(std::ranges::count(places, place, &Mesh::Traffic::incoming) == 1,
              "two ranks must not share a device");
      std::vector<int> remote;
      for (int r = 0; r < size; ++r) {
        if (places[r].incoming.substr(1) != place.substr(1)) remote.push_back(r);
      }
      if (*net) comm->data->connect_through(**net, remote);
    };
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Use use(comm, true);
  *state = has_failed(comm)      ? ncclRemoteError
           : comm->in_progress   ? ncclInProgress
           : comm->lacks_network ? ncclInvalidUsage
                                 : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Use use(comm);
  require(!std::exchange(comm->finalized, true), "a communicator is finalised once");
  return carry_out(comm, [comm] {
    while (comm->queued && !comm->data->aborted) usleep(1000);
  });
}

// Even a communicator that is finalised, or non-blocking, waits here for its peers to end theirs.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const Use use(comm);
  free_communicator(comm);
  wait_for_all(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  require(!comm->users || comm->waiting,
          "an abort frees the communicator, so no other thread may be at work in it");
  require(!comm->lacks_network, "a communicator that found no network has nothing to abort");
  free_communicator(comm);
  if (comm->queued) comm->data->release_peers();
  comm->data->aborted = comm->setup->aborted = true;
  comm->data->disconnect();
  ++knobs.aborts;
  return ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t, ncclComm_t comm) {
  const Use use(comm);
  require(type == ncclFloat16, "the double scales only float16");
  *op = ncclRedOp_t(ncclNumOps + comm->scales.size());
  comm->scales.push_back(__half2float(*static_cast<__half*>(scalar)));
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  require(group.depth-- > 0, "ncclGroupEnd needs an ncclGroupStart");
  if (group.depth || !group.comm) return ncclSuccess;
  const Group ended = std::exchange(group, {});
  const Use use(ended.comm);
  if (ended.task) return carry_out(ended.comm, ended.task);
  return carry_out(ended.comm, [ended] { launch(ended.comm, ended.stream, ended.calls); });
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add({kAllReduce, int64_t(count), type, op}, in, 1, out, 1, comm, stream);
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return add({kReduce, int64_t(count), type, op, root}, in, 1, out, root == comm->rank, comm,
             stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add({kReduceScatter, int64_t(count), type, op}, in, comm->size, out, 1, comm, stream);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return add({kBroadcast, int64_t(count), type, 0, root}, in, root == comm->rank, out, 1, comm,
             stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return add({kAllGather, int64_t(count), type}, in, 1, out, comm->size, comm, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add({kMessage, int64_t(count), type}, in, 1, nullptr, 0, comm, stream, peer);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add({kMessage, int64_t(count), type}, nullptr, 0, out, 1, comm, stream, peer);
}
}
