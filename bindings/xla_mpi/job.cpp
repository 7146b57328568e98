#include "job.h"

#include <algorithm>
#include <utility>

namespace commlib::xla_mpi {
namespace {

// No group's own tag is even.
constexpr int32_t kArrivalTag = 0;

int32_t tag_of(const std::vector<int32_t>& ranks) {
  uint64_t hash = 0;
  for (const int32_t rank : ranks) hash = ((hash ^ hash >> 29) + rank + 1) * 0x9e3779b97f4a7c15;
  return static_cast<int32_t>(hash >> 33) | 1;
}

std::string describe(const Group& group) {
  constexpr int kMostShown = 8;
  std::string text = "ranks ";
  for (int i = 0; i < std::min(group.size(), kMostShown); ++i) {
    text += (i ? ", " : "") + std::to_string(group.ranks[i]);
  }
  return group.size() > kMostShown ? text + ", ..." : text;
}

Failure last_failure() {
  const commlib_error& error = *commlib_last_error();
  std::string message = error.message;
  // The last line may say what to do with the communicator, which a JAX program does not have.
  if (const size_t last = message.rfind('\n'); message.find("communicator", last) != message.npos) {
    message.resize(last);
  }
  return {error.status, message, {error.ranks, error.ranks + error.rank_count}, error.reason};
}

}  // namespace

void check(commlib_status status) {
  if (status != COMMLIB_OK) throw last_failure();
}

Job& Job::get() {
  static Job& job = *new Job;
  return job;
}

void Job::attach(commlib_comm* world, double timeout, void (*keep_interrupt)()) {
  world_ = world;
  // A receive with no timeout of its own would wait for as long as its peer lives.
  options_ = {.struct_size = sizeof options_, .timeout = timeout};
  keep_interrupt_ = keep_interrupt;
}

void Job::declare(std::vector<int32_t> ranks, int first_device) {
  const std::lock_guard lock(mutex_);
  declared_ = {std::move(ranks), first_device};
}

Group& Job::take_declared(int first_device, int position) {
  const std::lock_guard lock(mutex_);
  const auto declared = std::exchange(declared_, std::nullopt);
  if (declared && declared->first_device == first_device &&
      std::cmp_less(position, declared->ranks.size()) && declared->ranks[position] == rank()) {
    return groups_.emplace_back(Group{declared->ranks, position, tag_of(declared->ranks), true});
  }
  // A group of this process alone is the only kind that is not declared.
  if (!declared && position == 0) return groups_.emplace_back(Group{{rank()}, 0, 1, false});
  throw Failure{COMMLIB_FAILED,
                "XLA asked for a group whose ranks commlib does not know. Compile and load "
                "programs through JAX, and from one thread"};
}

// Making a sub-group cannot be interrupted from another thread, and messages can. So the ranks
// first report to the lowest of them, which also notices if they expect different groups.
void Job::await_members(const Group& group) {
  const int32_t leader = std::ranges::min(group.ranks);
  int32_t tag = group.tag;
  const commlib_tensor tensor = {.data = &tag, .dtype = COMMLIB_INT32};
  if (rank() != leader) {
    check(commlib_send(world_, &tensor, leader, kArrivalTag, &options_));
    return check(commlib_recv(world_, &tensor, leader, kArrivalTag, &options_));
  }
  for (const int32_t member : group.ranks) {
    if (member == leader) continue;
    check(commlib_recv(world_, &tensor, member, kArrivalTag, &options_));
    if (tag == group.tag) continue;
    throw Failure{COMMLIB_MISMATCH,
                  "rank " + std::to_string(leader) + " is in a collective of " + describe(group) +
                      ", in that order, but rank " + std::to_string(member) +
                      " is in one of other ranks, or of another order: their meshes differ"};
  }
  for (const int32_t member : group.ranks) {
    if (member != leader) check(commlib_send(world_, &tensor, member, kArrivalTag, &options_));
  }
}

commlib_comm* Job::communicator(Group& group) {
  if (group.comm) return group.comm;
  if (group.awaits_warm_up) {
    throw Failure{COMMLIB_FAILED, "a program ran on one thread while another thread loaded one"};
  }
  try {
    await_members(group);
  } catch (Failure& failure) {
    if (failure.reason.empty()) throw;
    failure.message = failure.reason + ", so a collective of " + describe(group) + " cannot start";
    throw;
  }
  const std::string name = "JAX's mesh of " + describe(group);
  const commlib_subgroup_config config = {.struct_size = sizeof config,
                                          .ranks = group.ranks.data(),
                                          .size = group.size(),
                                          .name = name.c_str()};
  commlib_comm* comm;
  check(commlib_subgroup(world_, &config, &comm));
  const std::lock_guard lock(mutex_);
  group.comm = comm;
  if (failure_) throw *failure_;
  return comm;
}

void Job::exchange(std::span<const Message> messages) {
  std::vector<commlib_request*> requests(messages.size());
  bool is_broken = false;
  const auto note = [&](commlib_status status) {
    if (status != COMMLIB_OK && !std::exchange(is_broken, true)) fail(last_failure());
  };
  for (size_t i = 0; i < messages.size() && !is_broken; ++i) {
    const Message& message = messages[i];
    const commlib_tensor tensor = {
        .data = message.data, .dtype = COMMLIB_UINT8, .ndim = 1, .shape = &message.bytes};
    commlib_options options = options_;
    options.request = &requests[i];
    options.waits_next = 1;
    const auto post = message.is_send ? commlib_send : commlib_recv;
    note(post(world_, &tensor, message.group->ranks[message.peer], message.group->tag, &options));
  }
  for (commlib_request* request : requests) {
    if (request) note(commlib_wait(request, -1));
    commlib_request_free(request);
  }
  if (is_broken) throw *failure();
}

// A rank that has lost a peer breaks its other groups too. Their ranks should name the lost one.
void Job::find_first_cause(Failure& failure) {
  commlib_request* request = nullptr;
  const commlib_options options = {.struct_size = sizeof options, .request = &request};
  commlib_status status = commlib_barrier(world_, &options);
  if (status == COMMLIB_OK) status = commlib_wait(request, 0);
  if (status == COMMLIB_PEER_LOST && !commlib_last_error()->exited) {
    const std::string consequence = failure.message;
    failure = last_failure();
    failure.message = failure.reason + ", and then " + consequence;
  }
  commlib_request_free(request);
}

void Job::fail(Failure failure) {
  if (failure.status == COMMLIB_INTERRUPTED) keep_interrupt_();
  if (has_failed_) return;
  if (failure.status == COMMLIB_FAILED && !failure.reason.empty()) find_first_cause(failure);
  std::vector<commlib_comm*> comms = {world_};
  {
    const std::lock_guard lock(mutex_);
    if (failure_) return;
    failure_ = failure;
    has_failed_ = true;
    for (const Group& group : groups_) comms.push_back(group.comm);
  }
  for (commlib_comm* comm : comms) {
    if (comm) commlib_break(comm, failure.message.c_str());
  }
}

std::optional<Failure> Job::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Job::close() {
  std::vector<commlib_comm*> comms;
  {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = {COMMLIB_FAILED, "commlib.jax.distributed has been shut down"};
    has_failed_ = true;
    for (const Group& group : groups_) comms.push_back(group.comm);
  }
  for (commlib_comm* comm : comms) commlib_close(comm);
}

}  // namespace commlib::xla_mpi
