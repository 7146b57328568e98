#pragma once

#include <vector>

#include "base/cma.h"
#include "base/queue.h"
#include "collectives/device_messages.h"
#include "collectives/envelope.h"
#include "collectives/mapped_messages.h"
#include "collectives/matcher.h"
#include "transport/transport.h"

namespace commlib {

// One communicator's sends, receives and probes. Any number may be under way, and each takes
// constant time.
//
// A message has no coroutine until its envelope has gone or come, and a small one never has. While
// it waits it is parked, and its function is called again when it has been woken.
class PointToPoint {
 public:
  PointToPoint(const Group& group, Transport& transport, DeviceBackend& devices, CmaAccess& cma,
               MappedMessages mapped)
      : group_(group),
        transport_(transport),
        devices_(group, devices),
        cma_(cma),
        mapped_(mapped),
        matcher_(group.size, transport) {}

  Task send(Call& call);
  Task receive(Call& call);
  // It gives the call's `out` the message's shape, and no memory.
  void probe(Call& call);

 private:
  using Header = envelope::Header;

  bool is_on_fabric(int peer) const {
    return group_.has_network && peer != group_.rank && !group_.is_near(peer);
  }
  bool lend_scratch(Call& call, const View& view);
  void keep_scratch(Call& call);
  void post_envelope(Call& call, uint64_t tag, const Offer& input = {});
  Task send_in_steps(Call& call, bool reads_device);
  Task send_offering(Call& call);
  Task send_content(Call& call, Header header);

  void await_envelope(Call& call, uint64_t tag, Transfer::Buffer& buffer);
  bool has_envelope(Call& call);
  Task open_envelope(Call& call);
  Task open_any_envelope(Call& call);
  Task receive_to_device(Call& call);
  Task receive_content(Call& call, Header header, Error refusal);

  const Group& group_;
  Transport& transport_;
  DeviceMessages devices_;
  CmaAccess& cma_;
  MappedMessages mapped_;
  uint64_t sends_ = 0;
  // Sends that wait for their device, and later ones to their peer.
  TaggedQueues<Transfer> queued_sends_;
  Matcher matcher_;
  // For large tensors that are not dense: one for each direction. If each message freed its own,
  // glibc would return the pages to the kernel, and faulting them in would take most of its time.
  std::vector<Scratch> spare_scratch_;
};

}  // namespace commlib
