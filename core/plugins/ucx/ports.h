// This host's RDMA ports, and the one that a rank should use.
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

  // As UCX_NET_DEVICES has it.
  std::string name() const { return device + ":" + std::to_string(number); }
  bool is_active() const { return state == "active"; }
};

struct Inventory {
  std::vector<Port> ports;  // by name
  std::string problem;      // why a device's ports are missing from them
};

Inventory list_ports();

// The port's name, as UCX_NET_DEVICES spells it if it does. Empty if that rules the port out.
std::string allowed_name(const Port& port);

// Of the active ports that UCX_NET_DEVICES allows, the nearest to the cores that this thread may
// run on. Null if there is none.
const Port* choose_port(const std::vector<Port>& ports, int local_rank);

}  // namespace commlib::ucx
