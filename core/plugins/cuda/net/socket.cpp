#include "socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <system_error>

namespace commlib::net {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr std::array<uint8_t, 12> kMappedPrefix = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

template <class Raw>
Raw read_as(const Address& address) {
  Raw raw;
  std::memcpy(&raw, &address.storage, sizeof raw);
  return raw;
}

sockaddr* raw(Address& address) { return reinterpret_cast<sockaddr*>(&address.storage); }

int open_socket(const Address& address) {
  const int fd = socket(address.storage.ss_family, SOCK_STREAM | kSocketFlags, 0);
  if (fd < 0) throw system_failure("open a socket");
  return fd;
}

void turn_on(int fd, int level, int option) {
  const int on = 1;
  setsockopt(fd, level, option, &on, sizeof on);
}

}  // namespace

Address Address::of(const sockaddr& raw) {
  Address address;
  address.size = raw.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::memcpy(&address.storage, &raw, address.size);
  return address;
}

Address Address::parse(const char* numeric) {
  addrinfo hints = {}, *found = nullptr;
  hints.ai_flags = AI_NUMERICHOST;
  if (getaddrinfo(numeric, nullptr, &hints, &found) != 0) {
    throw Failure{kInvalidUsage, std::string("'") + numeric + "' is not a numeric IP address"};
  }
  const Address address = of(*found->ai_addr);
  freeaddrinfo(found);
  return address;
}

Address::Packed Address::pack() const {
  Packed packed = {};
  if (storage.ss_family == AF_INET) {
    const auto v4 = read_as<sockaddr_in>(*this);
    std::memcpy(&packed.ip[0], &kMappedPrefix, sizeof kMappedPrefix);
    std::memcpy(&packed.ip[sizeof kMappedPrefix], &v4.sin_addr, sizeof v4.sin_addr);
    std::memcpy(&packed.port, &v4.sin_port, sizeof packed.port);
  } else {
    const auto v6 = read_as<sockaddr_in6>(*this);
    std::memcpy(&packed.ip, &v6.sin6_addr, sizeof packed.ip);
    std::memcpy(&packed.port, &v6.sin6_port, sizeof packed.port);
  }
  return packed;
}

Address Address::unpack(const Packed& packed, const Address& own) {
  Address address;
  if (std::memcmp(&packed.ip, &kMappedPrefix, sizeof kMappedPrefix) == 0) {
    sockaddr_in v4 = {};
    v4.sin_family = AF_INET;
    std::memcpy(&v4.sin_addr, &packed.ip[sizeof kMappedPrefix], sizeof v4.sin_addr);
    std::memcpy(&v4.sin_port, &packed.port, sizeof v4.sin_port);
    std::memcpy(&address.storage, &v4, address.size = sizeof v4);
  } else {
    sockaddr_in6 v6 = {};
    v6.sin6_family = AF_INET6;
    v6.sin6_scope_id = read_as<sockaddr_in6>(own).sin6_scope_id;
    std::memcpy(&v6.sin6_addr, &packed.ip, sizeof v6.sin6_addr);
    std::memcpy(&v6.sin6_port, &packed.port, sizeof v6.sin6_port);
    std::memcpy(&address.storage, &v6, address.size = sizeof v6);
  }
  return address;
}

std::string Address::text() const {
  char host[NI_MAXHOST] = "", port[NI_MAXSERV] = "";
  getnameinfo(reinterpret_cast<const sockaddr*>(&storage), size, host, sizeof host, port,
              sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
  return std::string("port ") + port + " of " + host;
}

Failure system_failure(const std::string& action) {
  const int error = errno;
  return {kSystemError, "could not " + action + ": " + std::generic_category().message(error)};
}

Socket::Socket(int fd) : fd_(fd) {
  if (fd >= 0) turn_on(fd, IPPROTO_TCP, TCP_NODELAY);
}

Socket::~Socket() {
  if (fd_ < 0) return;
  const int error = errno;
  if (tls_) commlib_tls_destroy(tls_);
  shut_down();  // a forked child may hold a copy
  close(fd_);
  errno = error;
}

Socket Socket::listen(Address& address, int first_port, int last_port) {
  for (int port = first_port; port <= last_port; ++port) {
    Socket socket(open_socket(address));
    Address::Packed packed = address.pack();
    packed.port = {uint8_t(port >> 8), uint8_t(port)};
    address = Address::unpack(packed, address);
    // Or the connections that it accepted before would hold the port.
    if (port) turn_on(socket.fd_, SOL_SOCKET, SO_REUSEADDR);
    if (bind(socket.fd_, raw(address), address.size) == 0 && ::listen(socket.fd_, 4096) == 0 &&
        getsockname(socket.fd_, raw(address), &address.size) == 0) {
      return socket;
    }
    if (!port || errno != EADDRINUSE) throw system_failure("listen on " + address.text());
  }
  throw Failure{kInvalidUsage, "every port from " + std::to_string(first_port) + " to " +
                                   std::to_string(last_port) +
                                   " is in use; with NCCL, each rank of a host needs two "
                                   "(COMMLIB_PORTS)"};
}

Socket Socket::connect(const Address& address) {
  Socket socket(open_socket(address));
  const auto* to = reinterpret_cast<const sockaddr*>(&address.storage);
  if (::connect(socket.fd_, to, address.size) != 0 && errno != EINPROGRESS) return {};
  return socket;
}

Socket Socket::accept() const { return Socket(accept4(fd_, nullptr, nullptr, kSocketFlags)); }

void Socket::start_tls(bool is_server, const Key& key, bool allow_clear) {
  commlib_tls_config config = {};
  config.struct_size = sizeof config;
  config.socket = fd_;
  config.is_server = is_server;
  config.key = key.data();
  config.label = "commlib nccl";
  config.allow_clear = allow_clear;
  if (commlib_tls_create(&config, &tls_) != COMMLIB_OK) {
    throw Failure{kSystemError, commlib_last_error()->message};
  }
}

void Socket::shut_down() const { shutdown(fd_, SHUT_RDWR); }

Failure tls_failure(commlib_tls_result result, const std::string& link) {
  const int error = errno;
  if (result == COMMLIB_TLS_ENDED) {
    return {kRemoteError, link + (error ? " failed: " + std::generic_category().message(error)
                                        : " was closed by the other end")};
  }
  if (result == COMMLIB_TLS_CORRUPTED) {
    return {kSystemError, link + " carried bytes that were altered, replayed or injected"};
  }
  return {kSystemError, link + " failed, because the other end does not hold the job's key"};
}

}  // namespace commlib::net
