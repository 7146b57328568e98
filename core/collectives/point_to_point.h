#pragma once

#include <optional>
#include <vector>

#include "base/cma.h"
#include "base/queue.h"
#include "collectives/device_messages.h"
#include "collectives/mapped_messages.h"
#include "transport/transport.h"

namespace commlib {

// One communicator's sends and receives. Any number may be under way, and each takes constant time.
//
// A message has no coroutine until its envelope has gone or come, and a small one never has. While
// it waits it is parked, and send() or receive() is called again when it has been woken.
class PointToPoint final : ArrivalObserver {
 public:
  PointToPoint(const Group& group, Transport& transport, DeviceBackend& devices, CmaAccess& cma,
               MappedMessages mapped)
      : group_(group), transport_(transport), devices_(group, devices), cma_(cma), mapped_(mapped) {
    transport_.set_observer(*this);
  }

  Task send(Call& call);
  Task receive(Call& call);

 private:
  struct Header;

  void post_envelope(Call& call, const Offer& input = {});
  Task send_offering(Call& call);
  Task send_from_device(Call& call);
  Task send_content(Call& call, Header header);

  bool find_source(Call& call);
  std::optional<int> next_sender(uint64_t tag);
  void listen_to_all(bool starts);
  void on_arrival(uint64_t tag) override;
  Task receive_to_device(Call& call, Header header);
  Task receive_content(Call& call, Header header);

  const Group& group_;
  Transport& transport_;
  DeviceMessages devices_;
  CmaAccess& cma_;
  MappedMessages mapped_;
  uint64_t sends_ = 0;
  // Sends that wait for their device, and later ones with their peer and tag.
  TaggedQueues<Transfer> queued_sends_;
  // Receives from any source, and later ones with their tag.
  TaggedQueues<Transfer> queued_receives_;
  int listeners_ = 0;    // receives from any source that are first in their queue
  uint64_t served_ = 0;  // how many of those have found a sender
  std::vector<uint64_t> last_served_ = std::vector<uint64_t>(group_.size);  // by rank, that count
};

}  // namespace commlib
