#include "transport/link_transport.h"

#include <algorithm>
#include <bit>

namespace commlib {

size_t LinkTransport::window(int ranks) {
  return std::clamp<size_t>(std::bit_floor(size_t{2 << 20} / ranks), 32 << 10, 256 << 10);
}

void LinkTransport::add_to_active(int rank) {
  Peer& peer = peers_[rank];
  if (!peer.channel) {
    peer.channel = std::make_unique<Channel>(open_(rank), window(static_cast<int>(peers_.size())),
                                             observer_, rank);
  }
  active_.push_back(&peer);
  peer.active = true;
}

bool LinkTransport::progress() {
  bool moved = false;
  std::erase_if(active_, [&](Peer* peer) {
    moved |= peer->channel->progress();
    peer->active = peer->channel->is_busy();
    return !peer->active;
  });
  return moved;
}

void LinkTransport::add_poll_fds(std::vector<pollfd>& sockets) {
  for (const Peer* peer : active_) peer->channel->add_poll_fds(sockets);
}

Reach LinkTransport::reach(int peer) const {
  return peers_[peer].channel ? peers_[peer].channel->link().reach() : Reach::kUnknown;
}

bool LinkTransport::wind_down() {
  bool delivered = true;
  for (const Peer& peer : peers_) delivered &= !peer.channel || peer.channel->link().wind_down();
  return delivered;
}

}  // namespace commlib
