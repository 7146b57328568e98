// This host's RDMA ports, and the fabrics that they are on.
#pragma once

#include <string>
#include <vector>

namespace commlib::ucx {

struct Port {
  std::string device;
  int number = 0;
  std::string state;       // "active", "down", ...
  std::string link_layer;  // "InfiniBand" or "Ethernet"
  double gbps = 0;
  int numa_node = -1;
  bool is_iwarp = false;  // which shares Ethernet with RoCE, but cannot talk to it
  std::string subnet;     // of an active InfiniBand port, and otherwise empty

  // As UCX_NET_DEVICES has it.
  std::string name() const { return device + ":" + std::to_string(number); }
  bool is_active() const { return state == "active"; }
};

struct Inventory {
  std::vector<Port> ports;  // by name
  std::string problem;      // why a device's ports are missing from them
};

Inventory list_ports();

// Ports that may reach the ports of the same fabric on other hosts.
struct Fabric {
  std::string name;
  const Port* port;  // of its fastest, the nearest to the cores that this thread may run on
};

// Of the active ports that UCX_NET_DEVICES allows, the best first. Verbs cannot tell for sure which
// ports reach each other, so a port is in up to three:
//   - its InfiniBand subnet;
//   - all ports of its kind, since routers may join subnets;
//   - alone, if it is the first of equal ports, since those may be on separate networks.
std::vector<Fabric> list_fabrics(const std::vector<Port>& ports, int local_rank);

// The active ports that UCX_NET_DEVICES allows, as it spells them, with commas between them.
std::string allowed_names(const std::vector<Port>& ports);

}  // namespace commlib::ucx
