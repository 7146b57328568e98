#include "collectives/device_backend.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "base/hash.h"
#include "base/text.h"
#include "collectives/thresholds.h"

namespace commlib {
namespace {

// A device communicator most often fails because a rank died. Wait this long for the membership
// event, which names that rank.
constexpr Seconds kFailureEventDelay = 0.8;
// Data that a device has sent is assumed delivered this long after its kernel has ended.
constexpr Seconds kFlushTime = 1;
// The longest that an error is delayed while the device finishes an abort.
constexpr Seconds kAbortLimit = 0.5;
// Closing waits longer, since the process may end next.
constexpr Seconds kCloseLimit = 5;
// Each query of the device slows down the framework's own launches.
constexpr Seconds kQueryEvery = 50e-6;

// Of any communicator.
std::atomic<int> last_device = -1;

// A device cannot wake the driver, so the driver polls it.
template <class Condition>
Task poll_device(Call& call, Condition condition, const DeviceNetwork* network = nullptr) {
  call.awaited = -1;
  call.polls_device = true;
  Error failure;
  co_await call.fiber.until([&] {
    try {
      return condition();
    } catch (const Error& error) {
      failure = error;
      return true;
    }
  });
  if (failure) {
    // NCCL keeps only its last error, which is seldom the cause.
    const std::string cause = network ? network->recent_failure() : "";
    if (failure.message.find(cause) == std::string::npos) failure.message.insert(0, cause + "\n");
    const Seconds end = now() + kFailureEventDelay;
    co_await call.fiber.until([&] { return now() > end; });
    throw Error{
        failure.status,
        cat(call.title(), " failed: ", failure.message,
            "\nThe communicator is broken: shrink or close it. NCCL_DEBUG=WARN may show more.")};
  }
  call.polls_device = false;
}

// Gives every rank this one's `value`, as the payload of its record.
template <class T>
Task share(Call& call, Exchange& exchange, const T& value) {
  std::memcpy(exchange.prepare(sizeof value), &value, sizeof value);
  return exchange.run(call, {});
}

std::vector<commlib_part> to_parts(const std::vector<Part>& parts) {
  std::vector<commlib_part> converted;
  for (const Part& part : parts) converted.push_back({part.offset, part.size});
  return converted;
}

std::vector<commlib_part> only(int rank, int ranks, size_t bytes) {
  std::vector<commlib_part> parts(ranks);
  parts[rank].size = bytes;
  return parts;
}

commlib_command_kind command_kind(Kind kind) {
  // clang-format off
  switch (kind) {
    case Kind::kAllreduce:     return COMMLIB_COMMAND_ALLREDUCE;
    case Kind::kReduce:        return COMMLIB_COMMAND_REDUCE;
    case Kind::kReduceScatter: return COMMLIB_COMMAND_REDUCE_SCATTER;
    case Kind::kBroadcast:     return COMMLIB_COMMAND_BROADCAST;
    case Kind::kAllgather:     return COMMLIB_COMMAND_ALLGATHER;
    default:                   return COMMLIB_COMMAND_EXCHANGE;
  }
  // clang-format on
}

// Whether one tensor is this rank's own part of the other, which a device takes as it is.
bool is_in_place(const commlib_command& command, Kind kind, int rank) {
  if (command.in.axis_count || command.out.axis_count) return false;
  const auto *in = static_cast<std::byte*>(command.in.data),
             *out = static_cast<std::byte*>(command.out.data);
  if (kind == Kind::kAllgather || kind == Kind::kGather)
    return in == out + command.receive[rank].offset;
  return (kind == Kind::kReduceScatter || kind == Kind::kScatter) &&
         out == in + command.send[rank].offset;
}

}  // namespace

void DeviceBackend::attach(Call& call, int device, void* stream) {
  call.device = std::make_unique<DeviceWork>(device, stream, timeout_);
  if (int bound = -1; !device_.compare_exchange_strong(bound, device) && bound != device) {
    call.device.reset();
    throw Error{COMMLIB_BAD_VALUE, cat("the tensor is on cuda:", device,
                                       ", but this communicator has used cuda:", bound,
                                       "; for a second device, make another one with split")};
  }
  last_device = device;
  call.in.reach_through(*call.device);
  call.out.reach_through(*call.device);
}

void DeviceBackend::note_submission(Call& call) {
  if (call.is_collective()) return call.device->ticket.submit();
  if (call.in.bytes() + call.out.bytes() <= thresholds::kBufferedSend) return;
  const std::lock_guard lock(batching_);
  if (batch_) call.device->batch = batch_->add(call.root, call.kind == Kind::kSend);
}

void DeviceBackend::set_batching(bool on) {
  const std::lock_guard lock(batching_);
  batch_ = on ? std::optional(Batch()) : std::nullopt;
}

int DeviceBackend::usual_device() const {
  for (const int known : {device_.load(), last_device.load()}) {
    if (known >= 0) return known;
  }
  int32_t devices = 0;
  succeeded(device_plugin().count(&devices));
  // The local rank in the job, which a split does not change.
  const auto members = job_.members.begin();
  return std::ranges::count(members, members + job_.me, members[job_.me].host, &Member::host) %
         devices;
}

Task DeviceBackend::ready(Call& call) {
  if (!call.device) return {};
  return poll_device(call, [&call] { return call.device->is_ready(); });
}

Task DeviceBackend::init_comm(Call& call, Exchange& exchange) {
  if (std::exchange(initialized_, true)) co_return;
  if (!has_one_network()) co_return;
  const commlib_device_identity mine = call.device->identity();
  co_await share(call, exchange, mine);
  std::map<std::string_view, int> users;
  for (int r = 0; r < group_.size; ++r) {
    const auto payload = exchange.records[r].payload;
    const auto [first, is_new] = users.emplace(
        std::string_view(reinterpret_cast<const char*>(payload.data()), payload.size()), r);
    if (is_new) continue;
    if (group_.rank == r) {
      log_.warning("ranks ", group_.naming.of(first->second), " and ", group_.naming.of(r),
                   " share a GPU, which NCCL does not allow, ",
                   "so CUDA tensors go through host memory");
    }
    co_return;
  }

  commlib_device_comm_id id = group_.rank == 0 ? DeviceComm::make_id() : commlib_device_comm_id{};
  co_await share(call, exchange, id);
  std::memcpy(&id, exchange.records[0].payload.data(), sizeof id);
  comm_.emplace(*call.device, id, group_.rank, group_.size, route(!group_.on_one_host()));
  log_.info("CUDA tensors go through NCCL, on cuda:", call.device->device,
            group_.on_one_host()
                ? ""
                : ", and between hosts over " + job_.device_network->choice().description);
}

bool DeviceBackend::shares_network_with(int peer) const {
  return group_.local_ranks[peer] >= 0 ||
         job_.members[group_.members[peer]].device_network == job_.members[job_.me].device_network;
}

// Warns if not.
bool DeviceBackend::has_one_network() const {
  if (group_.on_one_host()) return true;
  const auto kind = [&](int rank) { return job_.members[group_.members[rank]].device_network; };
  for (int r = 1; r < group_.size; ++r) {
    if (kind(r) == kind(0)) continue;
    if (group_.rank == r) {
      log_.warning("ranks ", group_.naming.of(0), " and ", group_.naming.of(r),
                   " have different networks for NCCL, so CUDA tensors go through host memory. ",
                   "Here it has ", route(true).network,
                   ". NCCL_NET=commlib on all ranks gives them commlib's encrypted TCP");
    }
    return false;
  }
  return true;
}

commlib_device_route DeviceBackend::route(bool between_hosts) const {
  // Also on one host, since an elastic job may grow after NCCL has looked for its plugin.
  job_.device_network->open(job_);
  if (!between_hosts) return {"", "", ""};
  const NcclChoice& choice = job_.device_network->choice();
  return {choice.name.c_str(), choice.site_plugins.c_str(), choice.advice.c_str()};
}

Task DeviceBackend::agree_on_order(Call& call, Exchange& exchange) {
  LaunchTicket& ticket = call.device->ticket;
  constexpr uint64_t kNotReady = UINT64_MAX;
  while (true) {
    uint64_t time =
        ticket.are_earlier_decided() ? ticket.propose(mix(group_.id, call.number)) : kNotReady;
    co_await share(call, exchange, time);
    for (const Record& record : exchange.records) {
      uint64_t theirs;
      std::memcpy(&theirs, record.payload.data(), sizeof theirs);
      time = std::max(time, theirs);
    }
    if (time != kNotReady) {
      ticket.decide(time);
      break;
    }
    // No rank holds a place until all are ready, which they then stay.
    ticket.withdraw();
    co_await await_earlier(call);
    exchange.prepare(0);
    co_await exchange.run(call, {});
  }
  co_await await_order(call, [&] { return ticket.follows(nullptr); });
}

// The earlier calls may themselves be waiting for this one, on other ranks. Any order is safe.
Task DeviceBackend::await_earlier(Call& call) {
  LaunchTicket& ticket = call.device->ticket;
  const Seconds end = now() + order_limit_;
  co_await await_order(call, [&] { return ticket.are_earlier_decided() || now() > end; });
  if (ticket.are_earlier_decided()) co_return;
  ticket.pass_earlier();
  log_.warning(call.title(), " has waited ", order_limit_, " s for an earlier call on the GPU, ",
               "and goes ahead of it. Either a rank is late, or the ranks make the calls of ",
               "different groups in different orders: use one order on all");
}

Task DeviceBackend::run(Call& call, const Plan& plan, Exchange& exchange) {
  co_await agree_on_order(call, exchange);
  const bool is_root = group_.rank == call.root;
  auto send = to_parts(plan.send), receive = to_parts(plan.receive);
  if (call.kind == Kind::kGather) {
    send = only(call.root, group_.size, call.in.bytes());
    if (!is_root) receive.assign(group_.size, {});
  } else if (call.kind == Kind::kScatter) {
    receive = only(call.root, group_.size, call.out.bytes());
    if (!is_root) send.assign(group_.size, {});
  }
  commlib_command command = {
      call.device->get(), command_kind(call.kind), call.op,     call.root,     false,
      call.in.layout(),   call.out.layout(),       send.data(), receive.data()};
  command.overlaps = call.output_spoils_input() && !is_in_place(command, call.kind, group_.rank);
  if (call.kind == Kind::kBroadcast && !is_root) {
    command.in = {};
  } else if (call.kind == Kind::kBroadcast && call.in.is_same(call.out)) {
    command.out = {};
  }
  call.promised = true;
  start(*comm_, {&command, 1});
  co_await finish(call, *comm_);
}

DeviceComm& DeviceBackend::pair_with(int peer, const commlib_device_comm_id& id,
                                     const DeviceWork& work) {
  const commlib_device_route way = route(group_.local_ranks[peer] < 0);
  return pairs_.try_emplace(peer, work, id, group_.rank > peer, 2, way).first->second;
}

void DeviceBackend::start(DeviceComm& comm, std::span<const commlib_command> commands) {
  under_way_ += commands.size();  // and never decremented if they fail
  comm.start(commands);
}

Task DeviceBackend::finish(Call& call, DeviceComm& comm) {
  const DeviceNetwork* const network = job_.device_network.get();
  co_await poll_device(call, [&] { return comm.is_launched(*call.device); }, network);
  call.device->release_ticket();
  call.launched = true;
  has_launched_collective_ |= call.is_collective();
  Seconds asked = now();
  co_await poll_device(
      call,
      [&] {
        const Seconds moment = now();
        if (moment < asked + kQueryEvery) return false;
        asked = moment;
        return comm.is_finished(*call.device);
      },
      network);
  last_finished_ = asked;
  --under_way_;
}

// All at once, since the abort of one may wait for the kernels of another.
void DeviceBackend::abort_comms(Seconds limit) {
  for (const Seconds end = now() + limit; now() < end;) {
    bool all = !comm_ || comm_->poll_aborted();
    for (auto& [peer, comm] : pairs_) all &= comm.poll_aborted();
    if (all) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void DeviceBackend::abandon() {
  if (under_way_) abort_comms(kAbortLimit);
}

void DeviceBackend::close(const std::function<bool()>& is_needed) {
  while (now() < last_finished_ + kFlushTime && is_needed()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  abort_comms(kCloseLimit);
  comm_.reset();
  pairs_.clear();
}

}  // namespace commlib
