#include "engine/communicator.h"

#include <algorithm>

#include "base/hash.h"
#include "base/text.h"
#include "collectives/algorithms.h"
#include "collectives/doubling_exchange.h"
#include "engine/shrink_protocol.h"
#include "shm/backend.h"
#include "shm/direct_trial.h"
#include "transport/link_transport.h"

namespace commlib {

Communicator::Communicator(std::shared_ptr<Node> node, Group group, const Settings& settings,
                           Sockets parents)
    : node_(std::move(node)),
      group_(std::move(group)),
      settings_(settings),
      // A ring holds more than the window, so a buffered send never waits for room.
      segment_(group_.slot_count(), 2 * LinkTransport::window(group_.size)),
      cma_(group_.size,
           Tuning::either(settings.tuning.shm_direct, node_->prefers_direct_reads()
                                                          ? thresholds::kShmDirect
                                                          : thresholds::kNever),
           // DirectTrial has tried a filter that was there from the start.
           !node_->job().has_seccomp_filter, settings.log.for_rank(group_.naming.of(group_.rank))),
      access_(group_.rank, group_.size, settings.zero_copy,
              settings.log.for_rank(group_.naming.of(group_.rank))),
      sockets_(initial_sockets(group_, parents)),
      devices_(node_->job(), group_, settings.wait_policy.timeout, settings.wait_policy.warning(),
               settings.log.for_rank(group_.naming.of(group_.rank))) {
  notifier_.emplace();
  if (sockets_ == Sockets::kOwn || sockets_ == Sockets::kUndecided) {
    reservation_.emplace(descriptors_needed(group_, std::max(settings.streams, 1)));
  }
  if (sockets_ == Sockets::kOwn) notifier_->open_socket();
  monitor_.emplace(*node_, group_, *notifier_);
  transport_ = open_transport(*node_, group_, segment_, sockets_, *notifier_, *settings.kernels);
  const int streams = transport_->set_streams(std::max(settings.streams, 1));
  messages_.emplace(group_, *transport_, devices_, cma_,
                    MappedMessages(access_, *transport_, *settings.kernels));
  context_.emplace(group_, Topology::of(node_->job(), group_), streams, *settings.kernels,
                   settings.tuning, access_);
  if (group_.all_near() || group_.size == 1) {
    auto shm_exchange =
        std::make_unique<ShmExchange>(segment_, *notifier_, group_.rank, group_.size,
                                      settings.wait_policy.oversubscribed, settings.tuning);
    backends_.push_back(std::make_unique<ShmBackend>(*context_, *shm_exchange, cma_,
                                                     settings.wait_policy.oversubscribed));
    exchange_ = std::move(shm_exchange);
  } else {
    const size_t inline_total = Tuning::either(
        settings.tuning.inline_total,
        group_.on_one_host() ? thresholds::kTransportInlineTotal : thresholds::kNetworkInlineTotal);
    exchange_ = std::make_unique<DoublingExchange>(*transport_, context_->topology, inline_total,
                                                   group_.size);
  }
  backends_.push_back(std::make_unique<Algorithms>(*context_, *transport_));
  agreement_.emplace(*context_, *exchange_);
  engine_.emplace(static_cast<Executor&>(*this), *monitor_, *notifier_, settings.wait_policy,
                  settings.interrupt, settings.log.for_rank(group_.naming.of(group_.rank)));
  node_->subscribe(*engine_);
}

std::unique_ptr<Communicator> Communicator::open(std::shared_ptr<Node> node, Group group,
                                                 const Settings& settings) {
  std::unique_ptr<Communicator> communicator(
      new Communicator(std::move(node), std::move(group), settings));
  Operation operation(Kind::kConnect);
  communicator->run(operation);
  return communicator;
}

Error Communicator::close() {
  closing_ = true;
  return engine_->close([this](uint64_t finished, bool broken) {
    release(finished, broken, MembershipEvent::kFinal);
  });
}

bool Communicator::release(uint64_t finished, bool broken, MembershipEvent::CloseReason closing) {
  released_ = true;
  cma_.revoke();
  monitor_->announce_close(finished, closing);
  const bool interrupted = !broken && !deliver_sent();
  devices_.close([&] { return !broken && !monitor_->have_all_left(); });
  messages_.reset();
  transport_.reset();
  set_aside_.reset();
  reservation_.reset();
  node_->unsubscribe(*engine_);
  monitor_.reset();
  forget_channels(*node_, group_, sockets_);
  // What a failed start-up did not take.
  node_->forget(group_.memory_channel(finished + 1));
  backends_.clear();
  agreement_.reset();
  exchange_.reset();
  context_.reset();
  access_.unmap();
  notifier_.reset();
  segment_.memory.reset();
  node_.reset();
  return !interrupted;
}

// A send is done once its data is in a socket, which may be long before a busy peer reads it.
bool Communicator::deliver_sent() {
  Seconds waited = 0, checked = now();
  const Seconds timeout = engine_->timeout();
  bool warned = false;
  for (int pause_ms = 1; !transport_->wind_down(); pause_ms = std::min(2 * pause_ms, 50)) {
    if (waited > timeout) break;
    if (settings_.interrupt.is_due()) return false;
    if (waited > settings_.wait_policy.warning(timeout) && !std::exchange(warned, true)) {
      settings_.log.warning("closing, but other ranks have yet to receive what was sent to them");
    }
    poll(nullptr, 0, pause_ms);
    const Seconds moment = now();
    waited += std::min(moment - std::exchange(checked, moment), WaitPolicy::kMaxClockGap);
  }
  return true;
}

void Communicator::run(Operation& operation) {
  engine_->run(operation);
  if (operation.error) throw std::move(operation.error);
}

Task Communicator::start(Operation& operation) {
  switch (operation.kind) {
    case Kind::kSend:
      return messages_->send(operation);
    case Kind::kRecv:
      return messages_->receive(operation);
    case Kind::kProbe:
      messages_->probe(operation);
      // Or a loop of probes that do not wait would never learn of a rank failure.
      if (operation.error && monitor_->has_faults()) {
        if (Error error = monitor_->check_empty_probe(operation)) throw operation.error = error;
      }
      return {};
    case Kind::kConnect:
      return connect(operation);
    default:
      if (operation.options.is_private && group_.has_network) {
        return collective_off_fabric(operation);
      }
      return collective(operation);
  }
}

// A group has connections of its own only if every rank can afford them.
Task Communicator::choose_sockets(Operation& operation) {
  set_aside_ = std::exchange(transport_, open_shared_transport(*node_, group_, *notifier_));
  DoublingExchange votes(*transport_, context_->topology, 0, group_.size);
  votes.prepare(0);
  co_await votes.run(operation, {.hash = reservation_->is_within_budget()});
  transport_ = std::move(set_aside_);
  if (std::ranges::all_of(votes.records,
                          [](const Record& vote) { return vote.signature.hash != 0; })) {
    sockets_ = Sockets::kOwn;
    notifier_->open_socket();
  } else {
    sockets_ = Sockets::kShared;
    reservation_.reset();
  }
}

// It ends with a barrier.
Task Communicator::choose_direct_reads(Operation& operation) {
  DirectTrial trial(group_, segment_, *notifier_, *settings_.kernels, settings_.tuning,
                    settings_.log);
  co_await trial.run(operation);
  co_await barrier(operation);
  if (!trial.prefers_direct_reads()) co_return;
  node_->prefer_direct_reads();
  cma_.set_least(thresholds::kShmDirect);
}

Task Communicator::connect(Operation& operation) {
  if (sockets_ == Sockets::kUndecided) co_await choose_sockets(operation);
  Fd memory;
  co_await share_memory(*node_, group_, operation, segment_.size(), memory);
  segment_.memory = map_shared(memory, segment_.size());
  notifier_->move_to(segment_.slot(group_.slot_of(group_.rank)).wake_flag);
  for (int r = 0; r < group_.size; ++r) {
    if (group_.is_near(r)) access_.attach(r, segment_.slot(group_.slot_of(r)).access);
  }
  if (group_.origin.kind == Origin::kCreate) co_return co_await choose_direct_reads(operation);
  co_await barrier(operation);
}

Task Communicator::barrier(Call& call) {
  exchange_->prepare(0);
  return exchange_->run(call, {});
}

Task Communicator::collective(Operation& operation) {
  const size_t inline_limit = exchange_->inline_limit;
  unsigned offers = 0;
  if (std::max(operation.in.bytes(), operation.out.bytes()) >= thresholds::kMappedPages) {
    offers = context_->mapped.offer(operation, inline_limit);
  }
  if (operation.in.bytes() > inline_limit && !(offers & MappedTensors::kInput) &&
      agreement_->can_prestage(operation)) {
    backends_.front()->prestage(operation);
  }
  Task exchange = exchange_->run(operation, agreement_->propose(operation, offers));
  if (!exchange && !operation.continuation) return conclude(operation);
  return conclude_after(std::move(exchange), operation);
}

// A rank that makes another call waits on the fabric, so the ranks first check there that all of
// them make a private one. Whoever alters that exchange can only make the call fail.
Task Communicator::collective_off_fabric(Operation& operation) {
  // It is even, and so no ordinary call has it.
  const uint64_t hash = mix(group_.id, operation.number) >> 4 << 2 | 2;
  exchange_->prepare(0);
  co_await exchange_->run(operation, {.hash = hash});
  operation.avoids_fabric = std::ranges::all_of(
      exchange_->records, [&](const Record& record) { return record.signature.hash == hash; });
  co_await (operation.avoids_fabric ? collective(operation) : agreement_->explain(operation));
}

Task Communicator::conclude_after(Task exchange, Operation& operation) {
  co_await exchange;
  co_await conclude(operation);
  if (operation.continuation && !operation.error) co_await operation.continuation(operation);
}

Task Communicator::conclude(Operation& call) {
  MappedTensors& mapped = context_->mapped;
  if (agreement_->lacks_dtype(call)) return share_dtype_and_restart(call);
  if (!agreement_->matches(call)) {
    mapped.withdraw();
    return agreement_->explain(call);
  }
  if (agreement_->is_on_device() && !call.staged) return conclude_on_device(call);
  if (agreement_->finish_or_plan(call)) {
    if (exchange_->records[group_.rank].signature.offers) mapped.withdraw();
    return {};
  }
  if (context_->plan.has_offers) mapped.open(call);
  if (!call.gathers_in_place(context_->plan.receive[group_.rank].offset)) call.separate_input();
  // The last back end accepts everything.
  return (*std::ranges::find_if(backends_, [&](auto& each) { return each->accepts(call); }))
      ->run(call);
}

Task Communicator::share_dtype_and_restart(Operation& call) {
  context_->mapped.withdraw();
  co_await agreement_->share_dtype(call);
  co_await collective(call);
}

Task Communicator::conclude_on_device(Operation& call) {
  // Off the root, a scatter may have no tensor at all.
  if (!call.device) devices_.attach(call, devices_.usual_device(), COMMLIB_NO_STREAM);
  if (agreement_->finish_or_plan(call)) co_return;
  const bool is_for_devices = DeviceBackend::accepts(call);
  if (is_for_devices) co_await devices_.init_comm(call, *exchange_);
  if (is_for_devices && devices_.has_comm()) {
    co_await devices_.run(call, context_->plan, *exchange_);
  } else {
    call.device->release_ticket();
    // From the start, as if they were strided tensors of the host.
    co_await devices_.ready(call);
    call.staged = true;
    co_await collective(call);
  }
}

std::vector<int> Communicator::absent() const {
  return segment_.memory ? exchange_->absent() : std::vector<int>();
}

void Communicator::abandon() {
  cma_.revoke();
  context_->mapped.revoke();
  access_.unmap();
  transport_->abandon();
  devices_.abandon();
}

bool Communicator::has_near_members(const JobInfo& job) {
  const int host = job.members[job.me].host;
  return job.shared_memory && std::ranges::count(job.members, host, &Member::host) > 1;
}

Group Communicator::derive(const Node& node, Origin::Kind kind, uint64_t id, std::vector<int> ranks,
                           Naming naming) const {
  for (int& rank : ranks) rank = group_.members[rank];
  return {node.job(), id, std::move(ranks), {kind, group_.id}, std::move(naming)};
}

std::unique_ptr<Communicator> Communicator::split(int64_t color, int64_t key) {
  struct Choice {
    int64_t color, key;
  };
  Choice mine = {color, key};
  std::vector<Choice> all(group_.size);
  Shape shape;
  shape.dtype = COMMLIB_INT64;
  const auto gather_choices = [&](Call& call) {
    call.in.assign_dense(&mine, shape.with_rows(2));
    call.out.assign_dense(all.data(), shape.with_rows(2 * group_.size));
  };
  Operation operation(Kind::kSplit);
  gather_choices(operation);
  // Taken inside the operation, because another thread may close this communicator at any time.
  std::shared_ptr<Node> node;
  operation.continuation = [&](Operation&) -> Task {
    node = node_;
    co_return;
  };
  run(operation);
  if (color == COMMLIB_NO_COLOR) return nullptr;

  std::vector<int> ranks;
  for (int r = 0; r < group_.size; ++r) {
    if (all[r].color == color) ranks.push_back(r);
  }
  std::ranges::stable_sort(ranks, {}, [&](int r) { return all[r].key; });
  const uint64_t id = mix(mix(group_.id, operation.number), color) | 1;
  try {
    return open(node, derive(*node, Origin::kSplit, id, ranks, group_.naming.restricted_to(ranks)),
                settings_);
  } catch (const Error& error) {
    if (error.status != COMMLIB_PEER_LOST) throw;
    // The new group has other rank numbers, and may have seen only a neighbour of the failed rank.
    // This one has lost a rank too, so its next call fails, and names that rank as the caller knows
    // it.
    Operation failing(Kind::kSplit);
    gather_choices(failing);
    run(failing);
    throw;
  }
}

std::unique_ptr<Communicator> Communicator::subgroup(const std::vector<int>& ranks, Naming naming,
                                                     const Settings& settings) {
  const std::shared_ptr<Node> node = weak_node_.lock();
  if (!node || released_) throw Error{COMMLIB_FAILED, "the communicator is closed"};
  // All of `ranks` have made the same number of groups of exactly these ranks, so they arrive at
  // the same id with no exchange.
  uint64_t id = mix(group_.id, ~uint64_t{0});
  for (const int rank : ranks) id = mix(id, rank);
  {
    const std::lock_guard lock(subgroups_mutex_);
    id = mix(id, ++subgroups_[id]) | 1;
  }
  return open(node, derive(*node, Origin::kSubgroup, id, ranks, std::move(naming)), settings);
}

std::unique_ptr<Communicator> Communicator::shrink() {
  // The survivors have failed in different calls, so some of those that they made have no partner.
  LaunchTicket::pass_all();
  std::shared_ptr<Node> node;
  bool interrupted = false;
  engine_->close([&](uint64_t finished, bool broken) {
    node = node_;
    interrupted =
        !release(finished, broken, MembershipEvent::kShrinking) || engine_->close_was_interrupted();
  });
  if (!node) throw Error{COMMLIB_FAILED, "the communicator is closed"};
  ShrinkProtocol protocol(*node, group_, settings_);
  std::unique_ptr<Communicator> next;
  try {
    if (interrupted) throw Error{COMMLIB_INTERRUPTED, "shrink was interrupted"};
    const std::vector<int> ranks = protocol.run(engine_->timeout(), closing_);
    Group survivors = derive(*node, Origin::kShrink, successor_of(group_.id), ranks,
                             group_.naming.restricted_to(ranks));
    next.reset(new Communicator(node, std::move(survivors), settings_, sockets_));
  } catch (...) {
    protocol.withdraw();
    throw;
  }
  next->engine_->take_timeout_from(*engine_);
  Operation connect(Kind::kConnect);
  next->engine_->run(connect);
  if (connect.error.excluded) throw std::move(connect.error);
  // Any other failure is left for the next call to report. Another rank may be through already,
  // and all must see the same series of communicators.
  return next;
}

void Communicator::confirm_death(int member) const {
  const std::shared_ptr<Node> node = weak_node_.lock();
  if (!node) return;
  const JobInfo& job = node->job();
  if (member < 0 || member >= std::ssize(job.members)) {
    throw Error{COMMLIB_BAD_VALUE,
                cat("member must be from 0 to ", job.members.size() - 1, ", not ", member)};
  }
  if (member != job.me) node->publish({MembershipEvent::kLost, member});
}

void Communicator::set_streams(int count) {
  Operation operation(Kind::kSetStreams);
  operation.root = count;  // which the ranks must agree on
  if (count < 1 || count > kMaxStreams) {
    operation.error = {COMMLIB_BAD_VALUE, cat("streams must be from 1 to 16, not ", count)};
  }
  operation.continuation = [&](Operation&) -> Task {
    context_->streams = transport_->set_streams(count);
    co_return;
  };
  run(operation);
}

}  // namespace commlib
