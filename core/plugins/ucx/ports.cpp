#include "ports.h"

#include <infiniband/verbs.h>
#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <memory>
#include <set>
#include <sstream>
#include <tuple>

namespace commlib::ucx {
namespace {

const char* state_name(ibv_port_state state) {
  // By ibv_port_state.
  constexpr const char* kNames[] = {"unknown", "down", "init", "armed", "active", "deferred"};
  return kNames[static_cast<size_t>(state) < std::size(kNames) ? state : 0];
}

// The kernel caps active_speed at NDR's code, which is the last that fits its 8 bits. Older kernels
// leave active_speed_ex zero, and older headers of rdma-core lack it.
int speed_code(const auto& port) {
  if constexpr (requires { port.active_speed_ex; }) {
    if (port.active_speed_ex) return port.active_speed_ex;
  }
  return port.active_speed;
}

double rate_in_gbps(const ibv_port_attr& port) {
  // Both fields have one bit set. See ibv_query_port(3).
  const std::map<int, double> lanes = {{1, 1}, {2, 4}, {4, 8}, {8, 12}, {16, 2}};
  const std::map<int, double> speeds = {{1, 2.5}, {2, 5},   {4, 10},    {8, 10},   {16, 14},
                                        {32, 25}, {64, 50}, {128, 100}, {256, 200}};
  const auto width = lanes.find(port.active_width), speed = speeds.find(speed_code(port));
  return width == lanes.end() || speed == speeds.end() ? 0 : width->second * speed->second;
}

// Separate subnets often keep the default prefix, fe80:0:0:0. All ports of one subnet also have the
// same subnet manager, so its LID tells some of those apart.
std::string subnet_of(ibv_context* context, int number, const ibv_port_attr& port) {
  ibv_gid gid;
  if (port.link_layer == IBV_LINK_LAYER_ETHERNET || port.state != IBV_PORT_ACTIVE ||
      ibv_query_gid(context, number, 0, &gid) != 0) {
    return {};
  }
  const auto group = [&](int i) { return gid.raw[2 * i] << 8 | gid.raw[2 * i + 1]; };
  char text[48];
  std::snprintf(text, sizeof text, "%x:%x:%x:%x (SM LID %d)", group(0), group(1), group(2),
                group(3), port.sm_lid);
  return text;
}

// Returns an errno value.
int add_ports(ibv_device& device, std::vector<Port>& ports) {
  const std::unique_ptr<ibv_context, int (*)(ibv_context*)> context(ibv_open_device(&device),
                                                                    ibv_close_device);
  if (!context) return errno;
  ibv_device_attr attributes;
  if (const int error = ibv_query_device(context.get(), &attributes)) return error;
  int numa_node = -1;
  std::ifstream(std::string(device.ibdev_path) + "/device/numa_node") >> numa_node;
  for (int number = 1; number <= attributes.phys_port_cnt; ++number) {
    ibv_port_attr port = {};
    if (const int error = ibv_query_port(context.get(), number, &port)) return error;
    ports.push_back({device.name, number, state_name(port.state),
                     port.link_layer == IBV_LINK_LAYER_ETHERNET ? "Ethernet" : "InfiniBand",
                     rate_in_gbps(port), numa_node, device.transport_type == IBV_TRANSPORT_IWARP,
                     subnet_of(context.get(), number, port)});
  }
  return 0;
}

// The numbers in a file such as "0-3,8".
std::vector<int> read_ranges(const std::string& path) {
  std::vector<int> numbers;
  std::ifstream file(path);
  for (int first = 0; file >> first; file.ignore()) {
    int last = first;
    if (file.peek() == '-') file.ignore() >> last;
    while (first <= last) numbers.push_back(first++);
  }
  return numbers;
}

// By NUMA node: how far it is from the nearest core that this thread may run on.
std::map<int, int> node_distances() {
  // libibverbs takes its sysfs from this variable too.
  const char* sysfs = std::getenv("SYSFS_PATH");
  const std::string folder = std::string(sysfs ? sysfs : "/sys") + "/devices/system/node/";
  std::map<int, int> distances;
  cpu_set_t usable;
  if (sched_getaffinity(0, sizeof usable, &usable) != 0) return distances;
  const std::vector<int> nodes = read_ranges(folder + "online");
  for (const int node : nodes) {
    const std::string own = folder + "node" + std::to_string(node);
    const auto is_usable = [&](int core) { return CPU_ISSET(core, &usable); };
    if (std::ranges::none_of(read_ranges(own + "/cpulist"), is_usable)) continue;
    std::ifstream row(own + "/distance");
    for (const int other : nodes) {
      if (int distance = 0; row >> distance) {
        int& least = distances.try_emplace(other, distance).first->second;
        least = std::min(least, distance);
      }
    }
  }
  return distances;
}

// Keeps the ports with the least `key`.
template <class Key>
void keep_best(std::vector<const Port*>& ports, Key key) {
  const auto best = key(std::ranges::min(ports, {}, key));
  std::erase_if(ports, [&](const Port* port) { return key(port) != best; });
}

// The port's name, as UCX_NET_DEVICES spells it if it does. Empty if that rules the port out.
std::string allowed_name(const Port& port) {
  const char* given = std::getenv("UCX_NET_DEVICES");
  if (!given) return port.name();
  const bool negated = *given == '^';
  std::istringstream names(given + negated);
  for (std::string name; std::getline(names, name, ',');) {
    if (name == "all") name = port.name();
    if (name == port.name() || name == port.device) return negated ? "" : name;
  }
  return negated ? port.name() : "";
}

bool is_usable(const Port& port) { return port.is_active() && !allowed_name(port).empty(); }

// The ports of one fabric.
struct PortGroup {
  enum Extent { kSubnet, kKind, kOnePort };

  std::string name;
  Extent extent;
  std::vector<const Port*> ports;

  // The least is the best. A host has more ports for computing than for storage.
  auto order() const {
    const Port& port = *ports[0];
    return std::tuple(-port.gbps, port.is_iwarp, port.link_layer == "Ethernet", extent,
                      -std::ssize(ports));
  }
};

std::vector<PortGroup> group_ports(const std::vector<Port>& ports) {
  std::vector<PortGroup> groups;
  std::set<std::tuple<std::string, std::string, double>> seen;
  for (const Port& port : ports) {
    if (!is_usable(port)) continue;
    const auto add_to = [&](const std::string& name, PortGroup::Extent extent) {
      const auto found = std::ranges::find(groups, name, &PortGroup::name);
      if (found == groups.end()) return groups.push_back({name, extent, {&port}});
      found->ports.push_back(&port);
    };
    const std::string kind = port.is_iwarp ? "iWARP" : port.link_layer;
    if (!port.subnet.empty()) add_to(kind + " subnet " + port.subnet, PortGroup::kSubnet);
    add_to(kind, PortGroup::kKind);
    if (seen.emplace(kind, port.subnet, port.gbps).second) {
      add_to(kind + " port " + port.name(), PortGroup::kOnePort);
    }
  }
  return groups;
}

}  // namespace

Inventory list_ports() {
  Inventory found;
  // Null where the kernel has no RDMA at all.
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> devices(ibv_get_device_list(nullptr),
                                                                     ibv_free_device_list);
  for (ibv_device** device = devices.get(); device && *device; ++device) {
    if (const int error = add_ports(**device, found.ports)) {
      found.problem = std::string("cannot open ") + (*device)->name + ": " + std::strerror(error);
    }
  }
  std::ranges::sort(found.ports, {}, &Port::name);
  return found;
}

std::vector<Fabric> list_fabrics(const std::vector<Port>& ports, int local_rank) {
  std::vector<PortGroup> groups = group_ports(ports);
  // Before nearness: a rank beside the storage network's card must still reach the others.
  for (PortGroup& group : groups)
    keep_best(group.ports, [](const Port* port) { return -port->gbps; });
  std::ranges::stable_sort(groups, {}, &PortGroup::order);

  const std::map<int, int> distances = node_distances();
  std::vector<Fabric> fabrics;
  for (PortGroup& group : groups) {
    keep_best(group.ports, [&](const Port* port) {
      constexpr int kFarthest = 255;
      return distances.contains(port->numa_node) ? distances.at(port->numa_node) : kFarthest;
    });
    fabrics.push_back({group.name, group.ports[local_rank % group.ports.size()]});
  }
  return fabrics;
}

std::string allowed_names(const std::vector<Port>& ports) {
  std::string names;
  for (const Port& port : ports) {
    if (is_usable(port)) names += (names.empty() ? "" : ",") + allowed_name(port);
  }
  return names;
}

}  // namespace commlib::ucx
