#pragma once

#include "control/node.h"
#include "transport/link.h"

namespace commlib {

// One stream of the connection that a member shares with all of its communicators. It needs no
// descriptor of its own, and wakes a sleeper through the Notifier.
class SharedLink final : public Link {
 public:
  SharedLink(Node& node, int member, uint64_t channel, const Notifier& notifier)
      : connection_(node.multiplexer().connection_to(member)), channel_(channel) {
    node.dial(member, Purpose::kData, Multiplexer::kChannel);
    connection_.open(channel_, notifier);
  }
  ~SharedLink() override { connection_.close(channel_); }

  size_t write(std::span<const iovec> pieces) override {
    return connection_.write(channel_, pieces);
  }
  size_t read(std::byte* to, size_t size) override { return connection_.read(channel_, to, size); }
  Reach reach() const override {
    const SharedConnection::State state = connection_.state(channel_);
    if (state == SharedConnection::State::kConnecting) return Reach::kUnknown;
    return state == SharedConnection::State::kOpen ? Reach::kOpen : Reach::kDisconnected;
  }
  bool wind_down() override { return connection_.is_delivered(channel_); }

 private:
  SharedConnection& connection_;
  const uint64_t channel_;
};

}  // namespace commlib
