#include "engine/routes.h"

#include "base/hash.h"
#include "transport/link_transport.h"
#include "transport/plugin_transport.h"
#include "transport/routed_transport.h"
#include "transport/striped_transport.h"
#include "transport/tcp_link.h"

namespace commlib {

namespace {

uint64_t channel_of(const Group& group, int stream) {
  return stream ? mix(group.id, ~uint64_t(stream)) | 1 : group.id;
}

}  // namespace

std::unique_ptr<Transport> open_transport(Node& node, const Group& group, const Segment& segment,
                                          Notifier& notifier, const KernelSet& kernels) {
  std::vector<bool> in_memory(group.size);
  for (int r = 0; r < group.size; ++r) in_memory[r] = r == group.rank || group.is_near(r);
  const auto open_links = [&, in_memory](int stream) {
    const uint64_t channel = channel_of(group, stream);
    const auto open_link = [&, in_memory, channel](int peer) -> std::unique_ptr<Link> {
      if (!in_memory[peer]) return std::make_unique<TcpLink>(node, group.members[peer], channel);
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
      in_memory);
}

void forget_channels(Node& node, const Group& group) {
  for (int stream = 0; stream < kMaxStreams; ++stream) node.forget(channel_of(group, stream));
}

const char* transport_name(const Group& group) {
  if (group.all_near()) return "shm";
  const bool mixed = group.shares_memory && group.local_size > 1;
  if (group.has_network) return mixed ? "shm+ucx" : "ucx";
  return mixed ? "shm+tcp" : "tcp";
}

}  // namespace commlib
