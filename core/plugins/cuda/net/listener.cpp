#include "listener.h"

#include <sys/random.h>

#include <algorithm>

namespace commlib::net {

Listener::Listener() : jobs_(usable_jobs()) {
  if (jobs_.empty()) throw Failure{kInvalidUsage, "this process is in no job of commlib's"};
  jobs_.resize(std::min(jobs_.size(), handle_.offers.size()));
  handle_.magic = Handle::kMagic;
  if (getrandom(&handle_.listener, sizeof handle_.listener, 0) < 0) {
    throw system_failure("get random bytes");
  }
  for (size_t i = 0; i < jobs_.size(); ++i) {
    try {
      const Address address = Acceptor::add_client(*jobs_[i], handle_.listener, *this);
      handle_.offers[i] = {jobs_[i]->id, address.pack()};
    } catch (...) {
      // An earlier job's address may be gone, or a later job may have taken its ports.
      if (i == 0) throw;
    }
  }
}

std::shared_ptr<const Job> Listener::job_for(const Preamble& preamble) {
  const auto found = std::ranges::find(jobs_, preamble.job, &Job::id);
  return found != jobs_.end() && preamble.stream < (*found)->streams ? *found : nullptr;
}

void Listener::take(const Preamble& preamble, Socket socket) {
  const std::lock_guard lock(mutex_);
  if (!first_) {
    first_ = preamble;
    sockets_.resize(job_for(preamble)->streams);
  }
  if (sockets_.empty() || preamble.job != first_->job || preamble.sender != first_->sender) return;
  sockets_[preamble.stream] = std::move(socket);
}

void Listener::fail(const Failure& failure) {
  const std::lock_guard lock(mutex_);
  failure_ = failure;
}

std::unique_ptr<Connection> Listener::accept() {
  const std::lock_guard lock(mutex_);
  if (sockets_.empty() || !std::ranges::all_of(sockets_, &Socket::operator bool)) {
    if (failure_) throw *failure_;
    return nullptr;
  }
  const Job& job = *job_for(*first_);
  return std::make_unique<Connection>(std::exchange(sockets_, {}), false,
                                      job.link(first_->sender, job.member));
}

}  // namespace commlib::net
