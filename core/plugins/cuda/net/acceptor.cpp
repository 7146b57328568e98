#include "acceptor.h"

#include <poll.h>

#include <cerrno>
#include <tuple>

namespace commlib::net {
namespace {

constexpr size_t kMaxUnproven = 256;
// At the limit, the oldest makes way for a new one once it has had this long. So a burst of real
// streams does not drop its own, and idle ones cannot keep a real one out.
constexpr std::chrono::milliseconds kTimeWhenFull{100};

struct Acceptors {
  std::mutex mutex;
  std::map<std::tuple<std::string, int, int>, Acceptor> by_settings;
};

Acceptors& acceptors() {
  static Acceptors& acceptors = *new Acceptors;
  return acceptors;
}

}  // namespace

Address Acceptor::add_client(const Job& job, const ListenerId& id, Client& client) {
  const std::lock_guard all(acceptors().mutex);
  const std::tuple settings(job.address.text(), job.first_port, job.last_port);
  Acceptor& acceptor = acceptors().by_settings.try_emplace(settings, job).first->second;
  const std::lock_guard lock(acceptor.mutex_);
  acceptor.clients_[id] = &client;
  return acceptor.address_;
}

void Acceptor::remove_client(const ListenerId& id) {
  const std::lock_guard all(acceptors().mutex);
  auto& by_settings = acceptors().by_settings;
  for (auto each = by_settings.begin(); each != by_settings.end();) {
    std::unique_lock lock(each->second.mutex_);
    each->second.clients_.erase(id);
    const bool is_unused = each->second.clients_.empty();
    lock.unlock();
    each = is_unused ? by_settings.erase(each) : std::next(each);
  }
}

Acceptor::Acceptor(const Job& job)
    : address_(job.address),
      socket_(Socket::listen(address_, job.first_port, job.last_port)),
      thread_(start_thread("commlib-accept", [this] { serve(); })) {}

Acceptor::~Acceptor() {
  is_stopping_ = true;
  socket_.shut_down();
  thread_.join();
}

void Acceptor::serve() {
  while (!is_stopping_) {
    std::vector<pollfd> fds = {{socket_.fd(), short(has_room() ? POLLIN : 0), 0}};
    for (const Unproven& stream : unproven_) {
      const commlib_tls* tls = stream.socket.tls();
      fds.push_back({stream.socket.fd(), tls ? commlib_tls_events(tls) : short(POLLIN), 0});
    }
    poll(fds.data(), fds.size(), kTimeWhenFull.count());
    const std::lock_guard lock(mutex_);
    const auto now = Clock::now();
    auto polled = fds.begin();
    unproven_.remove_if([&](Unproven& stream) {
      return ((++polled)->revents && !advance(stream)) || now > stream.since + kTimeToProve;
    });
    if (fds[0].revents && !is_stopping_) accept_some();
  }
}

bool Acceptor::has_room() const {
  return unproven_.size() < kMaxUnproven || Clock::now() > unproven_.front().since + kTimeWhenFull;
}

void Acceptor::accept_some() {
  for (size_t count = 0; count < kMaxUnproven && has_room(); ++count) {
    if (Socket socket = socket_.accept()) {
      if (unproven_.size() == kMaxUnproven) unproven_.pop_front();
      unproven_.push_back({std::move(socket), Clock::now()});
    } else if (errno != EMFILE && errno != ENFILE) {
      return;
    } else if (!unproven_.empty()) {
      unproven_.pop_front();
      return;
    } else {
      const Failure failure = system_failure("accept one of NCCL's connections");
      for (const auto& [id, client] : clients_) client->fail(failure);
      return std::this_thread::sleep_for(kTimeWhenFull);  // the port stays readable
    }
  }
}

// Returns whether it is still unproven.
bool Acceptor::advance(Unproven& stream) {
  Socket& socket = stream.socket;
  if (stream.received < sizeof(Preamble)) {
    const ssize_t got =
        recv(socket.fd(), reinterpret_cast<char*>(&stream.preamble) + stream.received,
             sizeof(Preamble) - stream.received, 0);
    if (got <= 0) return got < 0 && errno == EAGAIN;
    if ((stream.received += got) < sizeof(Preamble)) return true;
  }
  const auto found = clients_.find(stream.preamble.listener);
  if (found == clients_.end()) return false;
  Client& client = *found->second;
  const std::shared_ptr<const Job> job = client.job_for(stream.preamble);
  if (!job) return false;
  try {
    if (!socket.tls()) {
      socket.start_tls(true, stream_key(*job, stream.preamble), may_be_clear(*job));
    }
  } catch (const Failure& failure) {
    client.fail(failure);
    return false;
  }
  if (const commlib_tls_result result = commlib_tls_handshake(socket.tls())) {
    return result == COMMLIB_TLS_PENDING;
  }
  // A new socket has room for it. If not, the sender retries.
  Confirmation confirmation = job->member;
  const iovec piece = {&confirmation, sizeof confirmation};
  size_t taken = 0;
  if (!commlib_tls_send(socket.tls(), &piece, 1, &taken) && taken == sizeof confirmation &&
      !commlib_tls_flush(socket.tls())) {
    client.take(stream.preamble, std::move(socket));
  }
  return false;
}

}  // namespace commlib::net
