#pragma once

#include "control/node.h"
#include "transport/link.h"

namespace commlib {

// A TCP connection of one communicator, opened when it is first used.
class TcpLink final : public Link {
 public:
  TcpLink(Node& node, int member, uint64_t channel);

  size_t write(std::span<const iovec> pieces) override;
  size_t read(std::byte* to, size_t size) override;
  void add_poll_fds(std::vector<pollfd>& sockets, bool reading, bool writing) const override;
  Reach reach() const override;
  bool wind_down() override { return !connection_ || connection_->wind_down(); }

 private:
  bool is_connected();
  size_t receive(std::byte* to, size_t size);

  Node& node_;
  const int member_;
  const uint64_t channel_;
  ConnectionPtr connection_;
  bool ended_ = false;
  bool unwritable_ = false;
  // Read ahead, so that a header and a small message take one system call.
  std::byte ahead_[4096];
  std::span<std::byte> unread_;
};

}  // namespace commlib
