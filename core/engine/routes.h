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

// The arguments must outlive the transport. `segment` need not be mapped yet.
std::unique_ptr<Transport> open_transport(Node& node, const Group& group, const Segment& segment,
                                          Notifier& notifier, const KernelSet& kernels);
// Once the transport is gone.
void forget_channels(Node& node, const Group& group);
const char* transport_name(const Group& group);

}  // namespace commlib
