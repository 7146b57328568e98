#pragma once

#include <poll.h>
#include <sys/uio.h>

#include <cstdint>
#include <deque>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include "base/fd.h"
#include "base/notifier.h"
#include "control/connection.h"

namespace commlib {

// The channels whose communicator has closed. A peer may still send for one. Thread-safe.
class ForgottenChannels {
 public:
  void insert(uint64_t channel) {
    const std::lock_guard lock(mutex_);
    channels_.insert(channel);
  }
  bool contains(uint64_t channel) const {
    const std::lock_guard lock(mutex_);
    return channels_.contains(channel);
  }

 private:
  mutable std::mutex mutex_;
  std::unordered_set<uint64_t> channels_;
};

// Many ordered streams of bytes over one socket, each named by a channel. Thread-safe, and no call
// waits.
//
// Whichever thread reads the socket keeps the data of all streams, and wakes their readers. A
// stream's sender stays within kWindow bytes of its reader. So the socket can always be read, and a
// stream that nobody reads holds up no other.
class SharedConnection {
 public:
  static constexpr size_t kWindow = 1 << 20;

  enum class State { kConnecting, kOpen, kEnded };

  // `wakeup` is an eventfd, which is written when poll_fd() changes.
  SharedConnection(const ForgottenChannels& forgotten, const Fd& wakeup)
      : forgotten_(forgotten), wakeup_(wakeup) {}

  ~SharedConnection();

  void attach(ConnectionPtr connection);
  pollfd poll_fd() const;
  // After an event on that.
  void progress();

  // `notifier` is told of whatever lets the stream go on, until close().
  void open(uint64_t channel, const Notifier& notifier);
  void close(uint64_t channel);
  // Bytes count as written only once the kernel has them. After a result of zero, the next call
  // must start with the same bytes.
  size_t write(uint64_t channel, std::span<const iovec> pieces);
  size_t read(uint64_t channel, std::byte* to, size_t size);
  // It has ended once no more can come, and all that came has been read.
  State state(uint64_t channel) const;
  // Whether the peer's host has all that was written, or will never take it.
  bool is_delivered(uint64_t channel) const;

 private:
  enum Kind : uint32_t { kOpen, kData, kCredit, kClose };
  struct Header {
    uint64_t channel;
    Kind kind;
    uint32_t size;  // of the data that follows, or of the credit
  };
  struct Stream {
    const Notifier* notifier = nullptr;
    bool peer_has_closed = false;

    size_t credit = kWindow;
    size_t unreported = 0;    // the data of its last frame, until write() has returned it
    uint64_t written_to = 0;  // where that frame ends, among the bytes of all frames
    uint64_t sent_to = 0;     // Connection::bytes_sent() when write() last returned data

    std::deque<std::string> incoming;
    size_t consumed = 0;  // of the first
    size_t held = 0;      // the peer's credit that is in use
    size_t owed = 0;      // of that, what has been read

    void notify() const {
      if (notifier) notifier->notify();
    }
  };
  // The part of a frame that the socket has not taken yet.
  struct Unsent {
    uint64_t channel;
    std::string bytes;
  };

  void send(const Header& header, std::span<const iovec> data = {});
  size_t send_now(std::span<const iovec> pieces);
  void flush();
  void receive();
  bool parse(std::string_view bytes);
  bool on_header();
  void end();

  const ForgottenChannels& forgotten_;
  const Fd& wakeup_;
  mutable std::mutex mutex_;
  ConnectionPtr connection_;
  bool ended_ = false, unwritable_ = false;
  std::unordered_map<uint64_t, Stream> streams_;
  std::deque<Unsent> backlog_;
  uint64_t queued_ = 0, sent_ = 0;  // bytes, since the start
  Header header_ = {};              // of the frame that is coming in
  size_t header_bytes_ = 0, data_left_ = 0;
};

}  // namespace commlib
