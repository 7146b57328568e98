#pragma once

#include <optional>

#include "acceptor.h"
#include "connection.h"

namespace commlib::net {

// The receiving end of one connection, until all of its streams have arrived.
class Listener final : Acceptor::Client {
 public:
  Listener();
  ~Listener() { Acceptor::remove_client(handle_.listener); }

  const Handle& handle() const { return handle_; }
  // Null until then.
  std::unique_ptr<Connection> accept();

 private:
  std::shared_ptr<const Job> job_for(const Preamble& preamble) override;
  void take(const Preamble& preamble, Socket socket) override;
  void fail(const Failure& failure) override;

  Handle handle_ = {};
  Jobs jobs_;
  std::mutex mutex_;
  std::optional<Preamble> first_;  // the other streams must have its job and its sender
  std::vector<Socket> sockets_;
  std::optional<Failure> failure_;
};

}  // namespace commlib::net
