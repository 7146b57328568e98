#include "base/notifier.h"

#include <linux/futex.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <cstring>

#include "base/random.h"

namespace commlib {
namespace {

sockaddr_un address_of(const WakeFlag& wake_flag) {
  sockaddr_un address = {AF_UNIX, {}};
  std::memcpy(address.sun_path + 1, wake_flag.socket_name, sizeof wake_flag.socket_name);
  return address;
}

}  // namespace

void Notifier::open_socket() {
  std::memcpy(own_.socket_name, random_nonce().data(), sizeof own_.socket_name);
  socket_ = Fd::open([] { return socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  const sockaddr_un address = address_of(own_);
  if (!socket_ ||
      bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    throw_errno("open a wake-up socket");
  }
  has_socket_ = true;
}

void Notifier::move_to(WakeFlag& wake_flag) {
  std::memcpy(wake_flag.socket_name, own_.socket_name, sizeof wake_flag.socket_name);
  wake_flag_.store(&wake_flag);
}

void Notifier::arm(int awaited) { wake_flag_.load()->state.store(armed_ = armed_for(awaited)); }

void Notifier::disarm() { wake_flag_.load()->state.store(0); }

void Notifier::sleep(Seconds limit, std::vector<pollfd>& sockets) {
  const timespec duration = to_timespec(limit);
  if (!socket_) {
    syscall(SYS_futex, &wake_flag_.load()->state, FUTEX_WAIT, armed_, &duration, nullptr, 0);
    return;
  }
  sockets.push_back({socket_.get(), POLLIN, 0});
  if (ppoll(sockets.data(), sockets.size(), &duration, nullptr) > 0 && sockets.back().revents) {
    char byte;
    recv(socket_.get(), &byte, 1, 0);
  }
}

void Notifier::wake(WakeFlag& wake_flag) const {
  if (!wake_flag.state.exchange(0)) return;
  // The ranks of one communicator either all have sockets, or none has.
  if (has_socket_) {
    const sockaddr_un address = address_of(wake_flag);
    sendto(socket_.get(), "", 1, MSG_NOSIGNAL, reinterpret_cast<const sockaddr*>(&address),
           sizeof address);
  } else {
    syscall(SYS_futex, &wake_flag.state, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }
}

}  // namespace commlib
