#include "engine/routes.h"

#include "base/hash.h"
#include "transport/link_transport.h"
#include "transport/plugin_transport.h"
#include "transport/routed_transport.h"
#include "transport/shared_link.h"
#include "transport/striped_transport.h"
#include "transport/tcp_link.h"

namespace commlib {

namespace {

uint64_t channel_of(const Group& group, int stream) {
  return stream ? mix(group.id, ~uint64_t(stream)) | 1 : group.id;
}

uint64_t shared_channel(const Group& group) { return channel_of(group, kMaxStreams); }

}  // namespace

Sockets initial_sockets(const Group& group, Sockets parent) {
  if (group.all_near() || group.size == 1) return Sockets::kNone;
  if (group.has_network || group.origin.kind == Origin::kCreate) return Sockets::kOwn;
  return group.origin.kind == Origin::kShrink ? parent : Sockets::kUndecided;
}

// Only an alltoall, gather or scatter connects to every peer, and a large group seldom makes one.
// A ring's two neighbours get the further streams.
size_t descriptors_needed(const Group& group, int streams) {
  constexpr int kMostPeers = 64;
  return 1 + std::min(group.size - group.slot_count(), kMostPeers) + 2 * (streams - 1);
}

std::unique_ptr<Transport> open_shared_transport(Node& node, const Group& group,
                                                 Notifier& notifier) {
  return std::make_unique<LinkTransport>(group.size, [&](int peer) {
    return std::make_unique<SharedLink>(node, group.members[peer], shared_channel(group), notifier);
  });
}

std::unique_ptr<Transport> open_transport(Node& node, const Group& group, const Segment& segment,
                                          const Sockets& sockets, Notifier& notifier,
                                          const KernelSet& kernels) {
  std::vector<bool> in_memory(group.size);
  for (int r = 0; r < group.size; ++r) in_memory[r] = r == group.rank || group.is_near(r);
  const auto open_links = [&, in_memory](int stream) {
    const uint64_t channel = channel_of(group, stream);
    const auto open_link = [&, in_memory, channel](int peer) -> std::unique_ptr<Link> {
      if (const int member = group.members[peer]; !in_memory[peer]) {
        if (sockets == Sockets::kOwn) return std::make_unique<TcpLink>(node, member, channel);
        return std::make_unique<SharedLink>(node, member, channel, notifier);
      }
      const int mine = group.slot_of(group.rank), theirs = group.slot_of(peer);
      return std::make_unique<RingLink>(segment.ring(mine, theirs), segment.ring(theirs, mine),
                                        segment.ring_capacity(), notifier,
                                        segment.slot(theirs).wake_flag, kernels);
    };
    return std::make_unique<LinkTransport>(group.size, open_link);
  };
  if (group.all_near() || group.size == 1) return open_links(0);
  if (!group.has_network) {
    in_memory.flip();
    return std::make_unique<StripedTransport>(open_links, in_memory);
  }
  return std::make_unique<RoutedTransport>(
      open_links(0),
      std::make_unique<PluginTransport>(node, group, notifier, LinkTransport::window(group.size)),
      open_shared_transport(node, group, notifier), in_memory);
}

void forget_channels(Node& node, const Group& group, Sockets sockets) {
  if (sockets == Sockets::kNone) return;
  node.multiplexer().forget(shared_channel(group));
  for (int stream = 0; stream < kMaxStreams; ++stream) {
    const uint64_t channel = channel_of(group, stream);
    // A start-up that failed here may have decided either way on another rank.
    if (sockets != Sockets::kShared) node.forget(channel);
    if (sockets != Sockets::kOwn) node.multiplexer().forget(channel);
  }
}

const char* transport_name(const Group& group) {
  if (group.all_near()) return "shm";
  const bool mixed = group.shares_memory && group.local_size > 1;
  if (group.has_network) return mixed ? "shm+ucx" : "ucx";
  return mixed ? "shm+tcp" : "tcp";
}

}  // namespace commlib
