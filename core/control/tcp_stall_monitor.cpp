#include "control/tcp_stall_monitor.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/stat.h>

namespace commlib {
namespace {

// Zero for anything but a socket.
ino_t socket_inode(int fd) {
  struct stat file = {};
  return fstat(fd, &file) == 0 && S_ISSOCK(file.st_mode) ? file.st_ino : 0;
}

// How often in a row the kernel has tried again without an answer.
int unanswered_retries(int fd) {
  tcp_info info = {};
  socklen_t size = sizeof info;
  if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) != 0 || info.tcpi_state == TCP_CLOSE) {
    return 0;
  }
  // One probe of a full window may simply be on its way.
  return std::max<int>(info.tcpi_retransmits, info.tcpi_probes - 1);
}

}  // namespace

void TcpStallMonitor::add(int member, const Fd& socket) {
  if (const ino_t inode = socket_inode(socket.get())) connections_[socket.get()] = {member, inode};
}

// The caller holds the fork mutex, under which no Fd closes.
void TcpStallMonitor::forget_closed() {
  std::erase_if(connections_,
                [](auto& each) { return socket_inode(each.first) != each.second.inode; });
}

void TcpStallMonitor::add_silences(Silences& silences) {
  const Seconds moment = clock_.time();
  // The fork of a large process takes long, and the heartbeat must not wait for it.
  if (const std::unique_lock lock(fork_mutex(), std::try_to_lock); lock) {
    forget_closed();
    for (auto& [fd, connection] : connections_) {
      const int retries = unanswered_retries(fd);
      const int before = std::exchange(connection.retries, retries);
      if (!before || retries < before) connection.stuck_since = retries ? moment : kForever;
      // By now the failure detector has decided, unless the peer had already left.
      if (moment - connection.stuck_since > 2 * clock_.timeout) shutdown(fd, SHUT_RDWR);
    }
  }
  for (const auto& [fd, connection] : connections_) {
    if (connection.retries) silences.note(connection.member, connection.stuck_since);
  }
}

void TcpStallMonitor::disconnect(int member) {
  const std::lock_guard lock(fork_mutex());
  std::erase_if(connections_, [&](const auto& each) {
    const auto& [fd, connection] = each;
    if (connection.member == member && socket_inode(fd) == connection.inode)
      shutdown(fd, SHUT_RDWR);
    return connection.member == member;
  });
}

}  // namespace commlib
