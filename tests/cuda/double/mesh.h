// Unix sockets between the ranks of one NCCL communicator, or a network plugin's connections.
#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <map>
#include <string>
#include <vector>

#include "network.h"

class Mesh {
 public:
  // By rank. `incoming` comes sized, and is filled.
  struct Traffic {
    std::string outgoing, incoming;
  };

  Mesh(std::string name, int rank, int size) : name_(name), rank_(rank), sockets_(size, -1) {}
  ~Mesh() {
    for (const int socket : sockets_) close(socket);
    close(listener_);
  }

  // Ends every swap of the peers, now and from now on.
  void release_peers() {
    for (int peer = 0; peer < int(sockets_.size()); ++peer) {
      const sockaddr_un theirs = address_of(peer);
      const int socket = open();
      connect(socket, reinterpret_cast<const sockaddr*>(&theirs), sizeof theirs);
      close(socket);
    }
  }

  // These two return false once `aborted` is set. Like NCCL on NVLink, they never notice a death.
  bool connect_all() {
    const int listener = listener_ = open();
    const sockaddr_un mine = address_of(rank_);
    require(!bind(listener, reinterpret_cast<const sockaddr*>(&mine), sizeof mine),
            "a unique id serves one communicator, in which each rank is taken once");
    listen(listener, 64);
    for (int peer = 0; peer < rank_; ++peer) {
      const sockaddr_un theirs = address_of(peer);
      const int socket = sockets_[peer] = open();
      while (connect(socket, reinterpret_cast<const sockaddr*>(&theirs), sizeof theirs) && pause());
      send(socket, &rank_, sizeof rank_, MSG_NOSIGNAL);
    }
    for (int missing = int(sockets_.size()) - rank_ - 1; missing && pause();) {
      const int socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
      int peer = 0;
      if (socket < 0 || recv(socket, &peer, sizeof peer, MSG_WAITALL) <= 0) continue;
      sockets_.at(peer) = socket;
      --missing;
    }
    return !aborted;
  }

  // Later swaps with `peers` go through the plugin.
  bool connect_through(const NetTable& net, const std::vector<int>& peers) {
    std::map<int, NetPeer> made;
    std::vector<Traffic> handles(sockets_.size());
    for (const int peer : peers) {
      if (!made.try_emplace(peer, net).first->second.listen(handles[peer].outgoing)) return fail();
      handles[peer].incoming = handles[peer].outgoing;
    }
    if (!swap(handles)) return false;
    for (bool all = false; !all;) {
      all = true;
      for (auto& [peer, link] : made) {
        if (!link.connect(handles[peer].incoming)) return fail();
        all &= link.is_connected();
      }
      if (!pause()) return false;
    }
    const std::lock_guard lock(swapping_);
    remote_ = std::move(made);
    return true;
  }
  // After an abort. It waits for a swap that is under way.
  void disconnect() {
    const std::lock_guard lock(swapping_);
    remote_.clear();
  }

  bool swap(std::vector<Traffic>& traffic) {
    const std::lock_guard lock(swapping_);
    traffic[rank_].incoming = traffic[rank_].outgoing;
    std::vector<size_t> sent(traffic.size()), got(traffic.size());
    while (!aborted) {
      std::vector<pollfd> waits = {{listener_, POLLIN, 0}};
      for (int r = 0; r < int(traffic.size()); ++r) {
        auto& [outgoing, incoming] = traffic[r];
        if (r == rank_) continue;
        if (const auto link = remote_.find(r); link != remote_.end()) {
          if (!link->second.advance(outgoing, sent[r], incoming, got[r])) return wait_for_abort();
          if (sent[r] < outgoing.size() || got[r] < incoming.size()) waits.push_back({-1, 0, 0});
          continue;
        }
        const auto move = [&](auto call, std::string& data, size_t& done, short event) {
          if (done == data.size()) return;
          const ssize_t moved =
              call(sockets_[r], &data[done], data.size() - done, MSG_DONTWAIT | MSG_NOSIGNAL);
          if (moved > 0) done += moved;
          const bool is_dead = !moved || (moved < 0 && errno != EAGAIN);
          if (done < data.size()) waits.push_back({is_dead ? -1 : sockets_[r], event, 0});
        };
        move(send, outgoing, sent[r], POLLOUT);
        move(recv, incoming, got[r], POLLIN);
      }
      if (waits.size() == 1) return true;
      if (poll(waits.data(), waits.size(), remote_.empty() ? 5 : 1) > 0 && waits[0].revents) break;
    }
    return false;
  }

  std::atomic<bool> aborted = false, failed = false;

 private:
  bool fail() { return failed = true, false; }
  // An error of the network does not end a kernel.
  bool wait_for_abort() {
    for (failed = true; pause();) continue;
    return false;
  }
  static int open() { return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }
  bool pause() const { return usleep(500), !aborted; }
  sockaddr_un address_of(int rank) const {
    sockaddr_un address = {AF_UNIX, {}};
    (name_ + "/" + std::to_string(rank)).copy(address.sun_path + 1, sizeof address.sun_path - 1);
    return address;
  }

  const std::string name_;
  const int rank_;
  std::vector<int> sockets_;
  std::mutex swapping_;
  std::map<int, NetPeer> remote_;
  int listener_ = -1;  // once all are connected, only `release_peers` comes here
};
