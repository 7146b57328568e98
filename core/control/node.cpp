#include "control/node.h"

#include <sys/eventfd.h>

#include "base/thread.h"

namespace commlib {

Node::Node(Roster roster, Log log, Describe describe)
    : roster_(std::move(roster)),
      log_(log),
      pulse_(roster_.heartbeat_timeout),
      gossip_(roster_.me, static_cast<int>(roster_.members.size()), pulse_,
              {.news = [this](const Fact& fact) { on_news(fact); },
               .describe = std::bind_front(describe, roster_.job, roster_.me),
               .report = std::bind_front(&Desk::deliver, &desk_)}),
      switchboard_(roster_, pulse_,
                   {.control_link = std::bind_front(&Gossip::add_link, &gossip_),
                    .data_link = std::bind_front(&Wiretap::add, &wiretap_),
                    .unreachable = [this](int member) { gossip_.learn({Fact::kGone, member}); },
                    .delivered = [this] { notify(); }}),
      wiretap_(pulse_),
      inquest_(roster_.me, static_cast<int>(roster_.members.size()), pulse_, gossip_),
      desk_(roster_, gossip_) {
  if (roster_.members.size() == 1) return;
  wakeup_ = Fd::open([] { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); });
  if (!wakeup_) throw_errno("open an event descriptor");
  try {
    desk_.open();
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
  gossip_.say_goodbye(now() + 1);
}

void Node::run() {
  std::vector<pollfd> fds;
  std::unique_lock lock(mutex_);
  const auto can_connect = [&] { return !failure_ && !is_out(); };
  const auto guarded = [&](auto step) {
    try {
      if (can_connect()) step();
    } catch (...) {
      failure_ = current_error();
      notify();
    }
  };
  for (Seconds next_beat = 0; !stopping_;) {
    // Silence is judged as of this moment, and only after the poll that follows it.
    const Seconds looked = pulse_.time();
    guarded([&] { mend_links(); });
    switchboard_.give_up([&](int member) {
      return !can_connect() || gossip_.has_departed(member) || gossip_.is_severed_from(member);
    });
    fds.assign(1, {wakeup_.get(), POLLIN, 0});
    gossip_.watch(fds);
    const size_t first_visit = fds.size();
    desk_.watch(fds);
    const size_t first_call = fds.size();
    Seconds limit = next_beat - pulse_.time();
    if (can_connect()) {
      switchboard_.watch(fds);
      limit = std::min(limit, switchboard_.patience());
    }
    lock.unlock();
    const timespec wait = to_timespec(limit);
    ppoll(fds.data(), fds.size(), &wait, nullptr);
    eventfd_t count;
    if (fds[0].revents) eventfd_read(wakeup_.get(), &count);
    lock.lock();
    gossip_.handle(fds.data() + 1, first_visit - 1);
    desk_.handle(fds.data() + first_visit, first_call - first_visit);
    guarded([&] { switchboard_.handle(fds.data() + first_call, fds.size() - first_call); });
    if (looked >= next_beat) {
      beat(looked);
      next_beat = looked + pulse_.beat;
    }
  }
}

void Node::beat(Seconds looked) {
  if (pulse_.timeout == kForever || is_out()) return;
  gossip_.beat();
  Silences silences;
  gossip_.add_silences(silences);
  switchboard_.add_silences(silences);
  wiretap_.add_silences(silences);
  inquest_.judge(silences, looked);
  gossip_.flush();
}

void Node::mend_links() {
  const int size = static_cast<int>(roster_.members.size());
  for (int distance = 1; distance < size; distance *= 2) {
    // Dialling can itself reveal a departure.
    for (int step = distance; step < size; ++step) {
      const int member = (roster_.me + step) % size;
      if (!gossip_.has_departed(member) && !gossip_.has_link(member) &&
          dialled_.insert(member).second) {
        switchboard_.dial(member, Purpose::kControl, 0);
      }
      // A way around a suspect carries the roll call that decides on it.
      if (!gossip_.has_departed(member) && !inquest_.suspects(member) &&
          !gossip_.is_severed_from(member)) {
        break;
      }
    }
  }
}

void Node::on_news(const Fact& fact) {
  if (fact.kind == Fact::kLost || fact.kind == Fact::kSevered) on_loss(fact);
  if (fact.kind == Fact::kGone) log_.debug("member ", fact.member, " has left");
  if (fact.kind == Fact::kAsked && !fact.group) {
    inquest_.answer_roll_call(fact.value);
  } else if (fact.kind == Fact::kAsked) {
    for (Listener* listener : listeners_) {
      if (const auto entered = listener->on_roll_call(fact.group, fact.value)) {
        gossip_.learn({Fact::kEntered, roster_.me, fact.group, *entered});
      }
    }
  } else if (fact.kind != Fact::kEntered) {
    notify();
  }
}

// The connections of a member that died end by themselves, and may still hold its last data.
void Node::on_loss(const Fact& fact) {
  if (fact.kind == Fact::kSevered) {
    const int other = static_cast<int>(fact.status);
    log_.debug("nothing passes between members ", fact.member, " and ", other);
    if (fact.member == roster_.me) wiretap_.hang_up(other);
    if (other == roster_.me) wiretap_.hang_up(fact.member);
    return;
  }
  log_.debug("member ", fact.member, " is lost");
  if (fact.member == roster_.me) {
    for (int member = 0; member < std::ssize(roster_.members); ++member) wiretap_.hang_up(member);
  } else if (fact.status != Fact::kEnded) {
    wiretap_.hang_up(fact.member);
  }
}

void Node::notify() {
  for (Listener* listener : listeners_) listener->on_news();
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

void Node::publish(const Fact& fact) {
  const std::lock_guard lock(mutex_);
  gossip_.learn(fact);
  // Sent from this thread, so that the fact is out even if the process ends next.
  gossip_.flush();
  wake();
}

std::vector<Gossip::Entry> Node::about(uint64_t group) const {
  const std::lock_guard lock(mutex_);
  return gossip_.about(group);
}

std::vector<Fact> Node::snapshot(std::initializer_list<uint64_t> groups) const {
  const std::lock_guard lock(mutex_);
  std::vector<Fact> facts;
  for (const uint64_t group : groups) {
    for (const Gossip::Entry& entry : gossip_.about(group)) facts.push_back(entry.fact);
  }
  return facts;
}

Error Node::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Node::dial(int member, Purpose purpose, uint64_t channel, Fd attachment) {
  const std::lock_guard lock(mutex_);
  switchboard_.dial(member, purpose, channel, std::move(attachment));
  wake();
}

void Node::introduce(uint64_t channel, std::string card) {
  const std::lock_guard lock(mutex_);
  switchboard_.introduce(channel, std::move(card));
}

Fd Node::take(int member, uint64_t channel) {
  const std::lock_guard lock(mutex_);
  return switchboard_.take(member, channel);
}

void Node::forget(uint64_t channel) {
  const std::lock_guard lock(mutex_);
  switchboard_.forget(channel);
}

}  // namespace commlib
