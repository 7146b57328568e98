#pragma once

#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "base/cma.h"
#include "collectives/device_messages.h"
#include "transport/transport.h"

namespace commlib {

// One communicator's sends and receives. Any number may be under way.
class PointToPoint {
 public:
  PointToPoint(const Group& group, Transport& transport, DeviceBackend& devices, CmaAccess& cma)
      : group_(group), transport_(transport), devices_(group, devices), cma_(cma) {}

  Task send(Call& call);
  Task receive(Call& call);

 private:
  Task wait_in_order(Call& call, uint64_t serial, bool reads_device);
  Task find_source(Call& call);
  std::optional<int> next_sender(uint64_t tag);

  const Group& group_;
  Transport& transport_;
  DeviceMessages devices_;
  CmaAccess& cma_;
  uint64_t sends_ = 0;
  // Sends whose envelope has to wait: peer, tag and serial number.
  std::set<std::tuple<int, int, uint64_t>> queued_sends_;
  // Receives from any source, and later ones with their tag: the tag and a serial number.
  std::set<std::pair<int, uint64_t>> queued_receives_;
  uint64_t receives_ = 0;
  std::vector<uint64_t> last_served_ = std::vector<uint64_t>(group_.size);  // such a serial number
};

}  // namespace commlib
