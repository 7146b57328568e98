#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "base/spin_lock.h"
#include "control/socket.h"
#include "tls/session.h"

namespace commlib {

// A socket between two members, with its TLS. Once the Handshake has opened it, it is thread-safe.
// No call waits.
class Connection {
 public:
  Connection(Fd socket, bool is_server, const Digest& key, std::string label, bool allow_clear)
      : socket_(std::move(socket)),
        tls_(socket_.get(), is_server, key, std::move(label), allow_clear) {}

  const Fd& socket() const { return socket_; }
  // For the Handshake.
  TlsSession& tls() { return tls_; }
  void open();
  // It is called once, by the thread that reads the bad bytes. Set it before the first read.
  void on_corruption(std::function<void()> callback) { on_corruption_ = std::move(callback); }

  bool is_encrypted() const { return is_encrypted_; }
  // These return what send_some() and receive_some() do. Bytes count as written only once the
  // kernel has them, so the next call must start with the bytes that were not counted.
  ssize_t write(std::span<const iovec> pieces);
  ssize_t read(void* to, size_t size);
  // Whether read() has more, although poll() may not say so.
  bool has_read_ahead() const;
  // Whether the stream has ended because it failed authentication.
  bool is_corrupted() const { return is_corrupted_; }

  // The bytes that the kernel has taken, and of those, the ones that the peer's host has.
  uint64_t bytes_sent() const;
  uint64_t bytes_delivered() const;

  // See commlib_tls_pad. It does nothing unless there has been a write since the last padding.
  void pad();
  // The same, if there has also been no write since the last call.
  void pad_if_idle();
  // See commlib::wind_down.
  bool wind_down();

 private:
  ssize_t write_encrypted(std::span<const iovec> pieces);
  bool try_padding();

  const Fd socket_;
  mutable SpinLock lock_;
  TlsSession tls_;
  std::function<void()> on_corruption_;
  bool is_encrypted_ = true;
  std::atomic<bool> is_corrupted_ = false;
  size_t uncounted_ = 0;  // encrypted already, but not yet all with the kernel
  bool needs_padding_ = true, is_idle_ = false;
};

// The control thread holds a weak reference, with which it pads a connection that its owner has
// stopped using.
using ConnectionPtr = std::shared_ptr<Connection>;

}  // namespace commlib
