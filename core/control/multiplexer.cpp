#include "control/multiplexer.h"

#include <sys/eventfd.h>

#include "base/error.h"
#include "base/thread.h"

namespace commlib {

Multiplexer::~Multiplexer() {
  if (!thread_.joinable()) return;
  stopping_ = true;
  eventfd_write(wakeup_.get(), 1);
  thread_.join();
}

SharedConnection& Multiplexer::connection_to(int member) {
  const std::lock_guard lock(mutex_);
  if (!thread_.joinable()) {
    wakeup_ = Fd::open([] { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); });
    if (!wakeup_) throw_errno("open an event descriptor");
    thread_ = start_thread("commlib-mux", [this] { run(); });
  }
  return connections_.try_emplace(member, forgotten_, wakeup_).first->second;
}

void Multiplexer::adopt(int member, ConnectionPtr connection) {
  connection_to(member).attach(std::move(connection));
}

std::vector<SharedConnection*> Multiplexer::connections() {
  const std::lock_guard lock(mutex_);
  std::vector<SharedConnection*> all;
  for (auto& [member, connection] : connections_) all.push_back(&connection);
  return all;
}

void Multiplexer::forget(uint64_t channel) {
  forgotten_.insert(channel);
  for (SharedConnection* connection : connections()) connection->close(channel);
}

void Multiplexer::run() {
  for (std::vector<pollfd> fds; !stopping_; fds.clear()) {
    try {
      serve(fds);
    } catch (const std::bad_alloc&) {
      poll(nullptr, 0, 10);  // and try again, since nothing has been lost
    }
  }
}

void Multiplexer::serve(std::vector<pollfd>& fds) {
  const std::vector<SharedConnection*> all = connections();
  for (SharedConnection* connection : all) fds.push_back(connection->poll_fd());
  fds.push_back({wakeup_.get(), POLLIN, 0});
  poll(fds.data(), fds.size(), -1);
  eventfd_t count;
  if (fds.back().revents) eventfd_read(wakeup_.get(), &count);
  for (size_t i = 0; i < all.size(); ++i) {
    if (fds[i].revents) all[i]->progress();
  }
}

}  // namespace commlib
