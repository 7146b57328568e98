#include "nccl_comm.h"

#include <pthread.h>
#include <signal.h>

#include <cstdlib>
#include <cstring>
#include <thread>
#include <utility>

#include "launch_plan.h"

using namespace commlib::cuda;

namespace {

// Far fewer than fill the queues of CUDA or NCCL.
constexpr size_t kMostQueued = 64;
constexpr size_t kMostKeys = 1 << 16;
// An aborted kernel lets those of its peers end without their data. The other ranks have been told
// of the failure, and get this long to set their own flags first.
constexpr std::chrono::milliseconds kAbortDelay{250};
// An abort frees the communicator, so it is safe beside a launch only once that does nothing but
// wait. A launch that takes this long is assumed to be waiting. Start-up does much more work, and
// no stream waits for it.
constexpr std::chrono::seconds kStuckAfter{2}, kStartUpStuckAfter{30};

bool do_launches_block() {
  const char* setting = std::getenv("CUDA_LAUNCH_BLOCKING");
  return setting && std::atoi(setting);
}

}  // namespace

commlib_device_comm::commlib_device_comm(Gpu& gpu, const commlib_device_comm_id& id, int rank,
                                         int size, const commlib_device_route& route)
    : gpu(gpu),
      rank(rank),
      size(size),
      stream(make_stream(gpu)),
      aborted(gpu.make_flag()),
      id_(id),
      networks_(route),
      launches_block_(do_launches_block()) {}

commlib_device_comm* commlib_device_comm::join(Gpu& gpu, const commlib_device_comm_id& id, int rank,
                                               int size, const commlib_device_route& route) {
  const std::shared_ptr<NcclComm> nccl(new NcclComm(gpu, id, rank, size, route));
  nccl->start_thread(&NcclComm::serve);
  nccl->self_ = nccl;
  return nccl.get();
}

void commlib_device_comm::start_thread(void (commlib_device_comm::*body)()) {
  // It may end before this counts it, but nothing reads the count until then.
  std::thread([nccl = shared_from_this(), body] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    pthread_setname_np(pthread_self(), "commlib-nccl");
    {
      const OnDevice current(nccl->gpu);
      const RelaxedCapture relaxed;
      (*nccl.*body)();
    }
    --nccl->threads_;
  }).detach();
  ++threads_;
}

void commlib_device_comm::release() {
  const auto last = std::move(self_);
  leave();
}

void commlib_device_comm::throw_failure() {
  const std::lock_guard lock(mutex_);
  if (failure_) throw *failure_;
}

void commlib_device_comm::note_failure() {
  __atomic_store_n(aborted, 1, __ATOMIC_SEQ_CST);
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = current_failure();
}

void commlib_device_comm::start(std::span<const commlib_command> commands) {
  throw_failure();
  if (launched_.size() >= kMostKeys) launched_.clear();
  bool may_wait = launches_block_ || unfinished_ >= kMostQueued;
  Works works;
  for (const commlib_command& command : commands) {
    may_wait |= launched_.insert(launch_key(command, size)).second;
    works.push_back(command.work->self);
    command.work->take(command, size);
  }
  for (const auto& work : works) work->stream = stream;
  unfinished_ += commands.size();
  if (!may_wait) return launch(works);
  const std::lock_guard lock(mutex_);
  for_thread_ = std::move(works);
  changed_.notify_all();
}

void commlib_device_comm::launch(const Works& works) {
  try {
    const std::lock_guard use(using_comm_);
    const RelaxedCapture relaxed;
    if (!is_connected_) connect();
    launch_commands(*this, works);
    for (const auto& work : works) work->mark_queued();
  } catch (...) {
    note_failure();
    for (const auto& work : works) work->mark_queued_after_failure();
  }
}

// NCCL refuses a network that it lacks before it contacts any peer, so the id can be used again.
void commlib_device_comm::connect() {
  std::string tried;
  while (const std::optional<std::string> network = networks_.next()) {
    try {
      return connect_over(*network);
    } catch (const Failure& failure) {
      if (failure.from_nccl != ncclInvalidUsage || network->empty()) throw;
      comm_ = nullptr;  // it holds nothing yet, and NCCL's clean-up expects a network
      tried += (tried.empty() ? "'" : " or '") + *network + "'";
    }
  }
  throw Failure{COMMLIB_FAILED, "NCCL has no network " + tried + ". " + networks_.advice};
}

void commlib_device_comm::connect_over(const std::string& network) {
  // In a group, so that there is a communicator to abort before the wait for the others begins.
  group([&](ncclComm_t) {
    ncclUniqueId unique;
    static_assert(sizeof unique == sizeof id_);
    std::memcpy(&unique, &id_, sizeof id_);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    if (!network.empty()) config.netName = network.c_str();
    check(ncclCommInitRankConfig(&made_, size, unique, rank, &config), "make a communicator");
    comm_ = made_;
  });
  is_connected_ = true;
}

void commlib_device_comm::start_group() const {
  if (leaving_) throw Failure{COMMLIB_FAILED, "the call was aborted"};
  check(ncclGroupStart(), "start a group");
}

void commlib_device_comm::end_group() const {
  ncclResult_t state = ncclGroupEnd();
  // NCCL_COMM_BLOCKING=0 overrides our choice.
  for (const Backoff backoff; state == ncclInProgress; backoff.pause()) {
    if (leaving_) throw Failure{COMMLIB_FAILED, "the call was aborted"};
    check(ncclCommGetAsyncError(comm_, &state), "report its state");
  }
  check(state, "reach the other ranks");
}

bool commlib_device_comm::poll_launched(const Work& work) {
  const bool launched = work.is_queued();
  throw_failure();
  return launched;
}

bool commlib_device_comm::poll_finished(const Work& work) {
  const bool finished = work.is_idle();
  // Afterwards, because a kernel that met an error ends too.
  throw_failure();
  const std::unique_lock use(using_comm_, std::try_to_lock);
  if (!use) return false;
  try {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(comm_, &state), "report its state");
    check(state, "reach the other ranks");
  } catch (const Failure&) {
    note_failure();
    throw;
  }
  unfinished_ -= finished;
  return finished;
}

bool commlib_device_comm::poll_aborted() {
  leave();
  const RelaxedCapture relaxed;
  return !threads_ && is_done(cudaStreamQuery(stream.get()));
}

void commlib_device_comm::leave() {
  __atomic_store_n(aborted, 1, __ATOMIC_SEQ_CST);
  const std::lock_guard lock(mutex_);
  if (leaving_.exchange(true)) return;
  changed_.notify_all();
  if (is_launching_) start_thread(&NcclComm::unblock);
}

// Also for a healthy communicator: ncclCommDestroy can wait for its peers, and nothing ends that
// wait.
bool commlib_device_comm::abort() {
  const ncclComm_t comm = comm_.exchange(nullptr);
  if (comm) ncclCommAbort(comm);
  return comm;
}

// The rest runs on the communicator's threads.

void commlib_device_comm::serve() {
  std::unique_lock lock(mutex_);
  while (!leaving_ || !for_thread_.empty()) {
    if (for_thread_.empty()) {
      changed_.wait(lock);
      continue;
    }
    is_launching_ = true;
    Works works = std::exchange(for_thread_, {});
    lock.unlock();
    launch(std::exchange(works, {}));
    lock.lock();
    is_launching_ = false;
  }
  changed_.notify_all();
  lock.unlock();
  if (unfinished_ && comm_) std::this_thread::sleep_for(kAbortDelay);
  abort();
}

void commlib_device_comm::unblock() {
  std::unique_lock lock(mutex_);
  const auto limit = is_connected_ ? kStuckAfter : kStartUpStuckAfter;
  while (!changed_.wait_for(lock, limit, [&] { return !is_launching_; })) {
    lock.unlock();
    if (abort()) return;
    lock.lock();
  }
}
