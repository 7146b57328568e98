// Which transport carries a communicator's messages to each peer.
#pragma once

#include <memory>

#include "base/notifier.h"
#include "control/group.h"
#include "control/node.h"
#include "shm/segment.h"
#include "transport/transport.h"

namespace commlib {

inline constexpr int kMaxStreams = 16;

// How a communicator reaches the ranks with which it shares no memory. All its ranks do the same.
enum class Sockets {
  kNone,       // there are no such ranks
  kUndecided,  // until start-up
  kOwn,        // the fastest: connections that only its driver reads
  kShared,     // the node's, which cost no descriptors
};

// `parent` is that of the communicator that `group` is made from.
Sockets initial_sockets(const Group& group, Sockets parent);
// About how many descriptors Sockets::kOwn may take.
size_t descriptors_needed(const Group& group, int streams);

// The arguments must outlive the transport. Until it is used, `segment` need not be mapped, nor
// `sockets` decided.
std::unique_ptr<Transport> open_transport(Node& node, const Group& group, const Segment& segment,
                                          const Sockets& sockets, Notifier& notifier,
                                          const KernelSet& kernels);
// A transport that needs neither a segment nor descriptors of its own. A group uses it either to
// decide on its sockets, or for private calls beside a plugin's network.
std::unique_ptr<Transport> open_shared_transport(Node& node, const Group& group,
                                                 Notifier& notifier);
// Once the transports are gone.
void forget_channels(Node& node, const Group& group, Sockets sockets);
const char* transport_name(const Group& group);

}  // namespace commlib
