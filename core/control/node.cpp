#include "control/node.h"

#include <sys/eventfd.h>

#include "base/thread.h"

namespace commlib {

Node::Node(JobInfo job, Log log, Describe describe)
    : job_(std::move(job)),
      log_(log),
      is_corrupted_(job_.members.size()),
      clock_(job_.heartbeat_timeout),
      gossip_(job_.me, static_cast<int>(job_.members.size()), clock_,
              {.on_event = [this](const MembershipEvent& event) { on_event(event); },
               .describe = std::bind_front(describe, job_.id, job_.me),
               .report = std::bind_front(&StatusServer::deliver, &status_server_)}),
      connections_(
          job_, clock_,
          {.control_connection = std::bind_front(&Gossip::add_connection, &gossip_),
           .data_connection = std::bind_front(&Node::on_data_connection, this),
           .unreachable = [this](int member) { gossip_.learn({MembershipEvent::kLeft, member}); },
           .corrupted = std::bind_front(&Node::on_corruption, this),
           .delivered = [this] { on_delivery(); }}),
      stall_monitor_(clock_),
      failure_detector_(job_.me, static_cast<int>(job_.members.size()), clock_, gossip_),
      status_server_(job_, gossip_) {
  if (job_.members.size() == 1) return;
  wakeup_ = Fd::open([] { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); });
  if (!wakeup_) throw_errno("open an event descriptor");
  try {
    status_server_.open();
  } catch (const Error& error) {
    log_.info("`commlib status` cannot ask this rank: ", error.message);
  }
  thread_ = start_thread("commlib-control", [this] { run(); });
}

Node::~Node() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake();
  thread_.join();
  gossip_.announce_leave(now() + 1);
}

void Node::run() {
  std::vector<pollfd> fds;
  std::unique_lock lock(mutex_);
  const auto can_connect = [&] { return !failure_ && !is_excluded(); };
  const auto guarded = [&](auto step) {
    try {
      if (can_connect()) step();
    } catch (...) {
      failure_ = current_error();
      notify();
    }
  };
  for (Seconds next_heartbeat = 0; !stopping_;) {
    // Silence is judged as of this moment, and only after the poll that follows it.
    const Seconds looked = clock_.time();
    guarded([&] { repair_connections(); });
    connections_.cancel_retries([&](int member) {
      return !can_connect() || gossip_.has_departed(member) || gossip_.is_disconnected_from(member);
    });
    fds.assign(1, {wakeup_.get(), POLLIN, 0});
    gossip_.add_poll_fds(fds);
    const size_t first_client = fds.size();
    status_server_.add_poll_fds(fds);
    const size_t first_handshake = fds.size();
    Seconds limit = next_heartbeat - clock_.time();
    if (can_connect()) {
      connections_.add_poll_fds(fds);
      limit = std::min(limit, connections_.next_timeout());
    }
    lock.unlock();
    const timespec wait = to_timespec(limit);
    ppoll(fds.data(), fds.size(), &wait, nullptr);
    eventfd_t count;
    if (fds[0].revents) eventfd_read(wakeup_.get(), &count);
    lock.lock();
    if (has_corruption_.exchange(false)) {
      for (int member = 0; member < std::ssize(is_corrupted_); ++member) {
        if (is_corrupted_[member]) on_corruption(member);
      }
    }
    gossip_.handle(fds.data() + 1, first_client - 1);
    status_server_.handle(fds.data() + first_client, first_handshake - first_client);
    guarded(
        [&] { connections_.handle(fds.data() + first_handshake, fds.size() - first_handshake); });
    if (looked >= next_heartbeat) {
      heartbeat(looked);
      guarded([&] { connections_.pad_idle_connections(); });
      for (Listener* listener : listeners_) listener->on_tick();
      next_heartbeat = looked + clock_.heartbeat_interval;
    }
  }
}

void Node::heartbeat(Seconds looked) {
  if (clock_.timeout == kForever || is_excluded()) return;
  gossip_.send_heartbeats();
  Silences silences;
  gossip_.add_silences(silences);
  connections_.add_silences(silences);
  stall_monitor_.add_silences(silences);
  failure_detector_.check(silences, looked);
  gossip_.flush();
}

void Node::repair_connections() {
  const int size = static_cast<int>(job_.members.size());
  for (int distance = 1; distance < size; distance *= 2) {
    // Dialling can itself reveal a departure.
    for (int step = distance; step < size; ++step) {
      const int member = (job_.me + step) % size;
      if (!gossip_.has_departed(member) && !gossip_.has_connection(member) &&
          dialled_.insert(member).second) {
        connections_.dial(member, Purpose::kControl, 0);
      }
      // Connect past a suspect too, so that the liveness probe has another route.
      if (!gossip_.has_departed(member) && !failure_detector_.suspects(member) &&
          !gossip_.is_disconnected_from(member)) {
        break;
      }
    }
  }
}

void Node::on_event(const MembershipEvent& event) {
  if (event.kind == MembershipEvent::kLost || event.kind == MembershipEvent::kDisconnected)
    on_failure(event);
  if (event.kind == MembershipEvent::kLeft) log_.debug("member ", event.member, " has left");
  if (event.kind == MembershipEvent::kProbe && !event.group) {
    failure_detector_.answer_probe(event.value);
  } else if (event.kind == MembershipEvent::kProbe) {
    for (Listener* listener : listeners_) {
      if (const auto entered = listener->on_progress_probe(event.group, event.value)) {
        gossip_.learn({MembershipEvent::kProbeReply, job_.me, event.group, *entered});
      }
    }
  } else if (event.kind != MembershipEvent::kProbeReply) {
    notify();
  }
}

// The connections of a member that died end by themselves, and may still hold its last data.
void Node::on_failure(const MembershipEvent& event) {
  if (event.kind == MembershipEvent::kDisconnected) {
    const int other = static_cast<int>(event.status);
    log_.debug("members ", event.member, " and ", other,
               event.value == MembershipEvent::kCorrupted
                   ? " have a link that failed authentication"
                   : " cannot reach each other");
    if (event.member == job_.me) stall_monitor_.disconnect(other);
    if (other == job_.me) stall_monitor_.disconnect(event.member);
    return;
  }
  log_.debug("member ", event.member, " is lost");
  if (event.member == job_.me) {
    for (int member = 0; member < std::ssize(job_.members); ++member)
      stall_monitor_.disconnect(member);
  } else if (event.status != MembershipEvent::kDied) {
    stall_monitor_.disconnect(event.member);
  }
}

void Node::on_data_connection(int member, Connection& connection) {
  stall_monitor_.add(member, connection.socket());
  connection.on_corruption([this, member] {
    is_corrupted_[member] = true;
    has_corruption_ = true;
    wake();
  });
}

void Node::on_corruption(int member) {
  gossip_.learn(link_failure(job_.me, member, MembershipEvent::kCorrupted));
  gossip_.flush();
}

void Node::on_delivery() {
  for (auto& [member, connection] : connections_.take_all(Multiplexer::kChannel)) {
    multiplexer_.adopt(member, std::move(connection));
  }
  notify();
}

void Node::notify() {
  for (Listener* listener : listeners_) listener->on_event();
}

void Node::wake() const {
  if (wakeup_) eventfd_write(wakeup_.get(), 1);
}

void Node::subscribe(Listener& listener) {
  const std::lock_guard lock(mutex_);
  listeners_.insert(&listener);
}

void Node::unsubscribe(Listener& listener) {
  const std::lock_guard lock(mutex_);
  listeners_.erase(&listener);
}

void Node::publish(const MembershipEvent& event) {
  const std::lock_guard lock(mutex_);
  gossip_.learn(event);
  // Sent from this thread, so that the event is sent even if the process ends next.
  gossip_.flush();
  wake();
}

std::vector<Gossip::Entry> Node::about(uint64_t group) const {
  const std::lock_guard lock(mutex_);
  return gossip_.about(group);
}

std::vector<MembershipEvent> Node::snapshot(std::initializer_list<uint64_t> groups) const {
  const std::lock_guard lock(mutex_);
  std::vector<MembershipEvent> events;
  for (const uint64_t group : groups) {
    for (const Gossip::Entry& entry : gossip_.about(group)) events.push_back(entry.event);
  }
  return events;
}

Error Node::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Node::dial(int member, Purpose purpose, uint64_t channel) {
  const std::lock_guard lock(mutex_);
  connections_.dial(member, purpose, channel);
  wake();
}

void Node::send_memory(int member, uint64_t channel, Fd memory) {
  const std::lock_guard lock(mutex_);
  connections_.send_memory(member, channel, std::move(memory));
  wake();
}

void Node::set_preamble(uint64_t channel, std::string preamble) {
  const std::lock_guard lock(mutex_);
  connections_.set_preamble(channel, std::move(preamble));
}

ConnectionPtr Node::take(int member, uint64_t channel) {
  const std::lock_guard lock(mutex_);
  return connections_.take(member, channel);
}

Fd Node::take_memory(int member, uint64_t channel) {
  const std::lock_guard lock(mutex_);
  return connections_.take_memory(member, channel);
}

void Node::forget(uint64_t channel) {
  const std::lock_guard lock(mutex_);
  connections_.forget(channel);
}

}  // namespace commlib
