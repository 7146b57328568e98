// Non-blocking TCP sockets, and TLS on them.
#pragma once

#include <sys/socket.h>

#include <array>
#include <memory>
#include <string>
#include <utility>

#include "commlib/tls.h"
#include "nccl_net.h"

namespace commlib::net {

using Key = std::array<uint8_t, COMMLIB_KEY_SIZE>;

struct Address {
  // As it travels in a handle. An IPv4 address is mapped into IPv6.
  struct Packed {
    std::array<uint8_t, 16> ip;
    std::array<uint8_t, 2> port;
  };

  static Address parse(const char* numeric);
  // A link-local address gets the scope of `own`.
  static Address unpack(const Packed& packed, const Address& own);
  static Address of(const sockaddr& raw);
  Packed pack() const;
  std::string text() const;

  sockaddr_storage storage = {};
  socklen_t size = 0;
};

// "could not ACTION: " and errno's text.
Failure system_failure(const std::string& action);

class Socket {
 public:
  Socket() = default;
  Socket(Socket&& other) noexcept
      : fd_(std::exchange(other.fd_, -1)), tls_(std::exchange(other.tls_, nullptr)) {}
  Socket& operator=(Socket other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(tls_, other.tls_);
    return *this;
  }
  ~Socket();

  // Sets the port of `address`: with `first_port`, a free one from there to `last_port`.
  static Socket listen(Address& address, int first_port, int last_port);
  // The connection is in progress. Empty, with errno set, if it failed at once.
  static Socket connect(const Address& address);
  // Empty, with errno set, if no connection could be taken.
  Socket accept() const;

  void start_tls(bool is_server, const Key& key, bool allow_clear);
  // Ends the connection after what was sent, and wakes a thread that polls it.
  void shut_down() const;

  explicit operator bool() const { return fd_ >= 0; }
  int fd() const { return fd_; }
  commlib_tls* tls() const { return tls_; }

 private:
  explicit Socket(int fd);

  int fd_ = -1;
  commlib_tls* tls_ = nullptr;
};

// Why a call of commlib/tls.h failed, from its result and errno.
Failure tls_failure(commlib_tls_result result, const std::string& link);

}  // namespace commlib::net
