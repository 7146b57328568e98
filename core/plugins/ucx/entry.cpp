// The plugin's tables.
#include <ucp/api/ucp_version.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <exception>
#include <locale>
#include <sstream>

#include "messenger.h"
#include "ports.h"

struct commlib_network : commlib::ucx::Network {
  using Network::Network;
};
struct commlib_worker : commlib::ucx::Messenger {
  using Messenger::Messenger;
};

namespace commlib::ucx {
namespace {

const char* keep(std::string text) {
  thread_local std::string kept;
  return (kept = std::move(text)).c_str();
}

std::string built_version() {
  return std::to_string(UCP_API_MAJOR) + "." + std::to_string(UCP_API_MINOR);
}

const char* probe() {
  unsigned major = 0, minor = 0, release = 0;
  ucp_get_version(&major, &minor, &release);
  if (major == UCP_API_MAJOR && minor >= UCP_API_MINOR) return nullptr;
  return keep("it was built for UCX " + built_version() + ", but UCX " + ucp_get_version_string() +
              " is loaded; update UCX, or take the older one out of LD_LIBRARY_PATH");
}

std::string json_string(const std::string& text) {
  std::string json = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') json += '\\';
    json += letter >= ' ' && letter <= '~' ? letter : '?';
  }
  return json + '"';
}

const char* describe() {
  const Inventory inventory = list_ports();
  std::ostringstream json;
  json.imbue(std::locale::classic());
  json << "{\"ucx\": " << json_string(ucp_get_version_string())
       << ", \"ucx_built\": " << json_string(built_version()) << ", \"ports\": [";
  for (const Port& port : inventory.ports) {
    json << (&port == inventory.ports.data() ? "" : ", ")
         << "{\"device\": " << json_string(port.device) << ", \"port\": " << port.number
         << ", \"state\": " << json_string(port.state)
         << ", \"link\": " << json_string(port.link_layer) << ", \"gbps\": " << std::showpoint
         << port.gbps << ", \"numa_node\": " << port.numa_node
         << ", \"subnet\": " << (port.subnet.empty() ? "null" : json_string(port.subnet)) << "}";
  }
  const std::vector<Fabric> fabrics = list_fabrics(inventory.ports, 0);
  json << "], \"chosen\": " << (fabrics.empty() ? "null" : json_string(fabrics[0].port->name()))
       << "}";
  return keep(json.str());
}

commlib_fabric_info explain_no_fabric(const Inventory& inventory) {
  const auto none = [](std::string problem, bool has_hardware) {
    return commlib_fabric_info{nullptr, 0, keep(std::move(problem)), has_hardware};
  };
  const auto& [ports, problem] = inventory;
  if (std::ranges::any_of(ports, &Port::is_active)) {
    return none("UCX_NET_DEVICES names no active RDMA port", false);
  }
  if (!problem.empty()) return none(problem, true);
  if (ports.empty()) return none("there is no RDMA device", false);
  return none("no RDMA port is active (" + ports[0].name() + " is " + ports[0].state + ")", true);
}

commlib_fabric_info find_fabrics(int32_t local_rank) {
  thread_local std::deque<std::string> texts;  // whose elements stay in place as it grows
  thread_local std::vector<commlib_fabric> fabrics;
  texts.clear();
  fabrics.clear();
  const Inventory inventory = list_ports();
  for (const auto& [name, port] : list_fabrics(inventory.ports, local_rank)) {
    // Only the RDMA ports of UCX_NET_DEVICES. A site often sets it to "all", or adds an Ethernet
    // interface, on which UCX would send a lane or a whole peer's data through its own TCP, in
    // clear.
    const std::string devices =
        std::getenv("UCX_NET_DEVICES") ? allowed_names(inventory.ports) : port->name();
    fabrics.push_back({texts.emplace_back(name).c_str(), texts.emplace_back(devices).c_str(),
                       static_cast<uint32_t>(port->gbps * 1000)});
  }
  if (fabrics.empty()) return explain_no_fabric(inventory);
  return {fabrics.data(), fabrics.size(), nullptr, true};
}

template <class Make>
const char* attempt(Make make) {
  try {
    make();
    return nullptr;
  } catch (const std::exception& error) {
    return keep(error.what());
  }
}

// During a transfer UCX mostly logs that a peer has gone, which the core reports more clearly.
template <auto kMethod, class... Arguments>
auto on_messenger(commlib_worker* worker, Arguments... arguments) noexcept {
  const LogCapture capture(worker->log(), COMMLIB_LOG_DEBUG);
  return (worker->*kMethod)(arguments...);
}

template <auto kMethod, class... Arguments>
auto on_worker(commlib_worker* worker, Arguments... arguments) noexcept {
  const LogCapture capture(worker->log(), COMMLIB_LOG_DEBUG);
  return (worker->worker().*kMethod)(arguments...);
}

constexpr commlib_transport_table kTransport = {
    .find_fabrics = find_fabrics,
    .open_network =
        [](const commlib_network_config* config, commlib_network** network) {
          return attempt([&] { *network = new commlib_network(*config); });
        },
    .close_network = [](commlib_network* network) { delete network; },
    .open_worker =
        [](commlib_network* network, const commlib_worker_config* config, commlib_worker** worker) {
          const LogCapture capture(network->log(), COMMLIB_LOG_WARNING);
          return attempt([&] { *worker = new commlib_worker(*network, *config); });
        },
    .close_worker =
        [](commlib_worker* worker) {
          const LogCapture capture(worker->log(), COMMLIB_LOG_DEBUG);
          worker->abandon();
          delete worker;
        },
    .address = [](commlib_worker* worker, size_t* size) -> const void* {
      *size = worker->worker().address().size();
      return worker->worker().address().data();
    },
    .connect = on_worker<&Worker::connect>,
    .disconnect = on_worker<&Worker::disconnect>,
    .failure =
        [](commlib_worker* worker, int32_t peer) {
          const std::string& failure = worker->worker().failure(peer);
          return failure.empty() ? nullptr : failure.c_str();
        },
    .send = on_messenger<&Messenger::send>,
    .receive = on_messenger<&Messenger::receive>,
    .cancel = on_messenger<&Messenger::cancel>,
    .progress = on_messenger<&Messenger::progress>,
    .is_idle = on_messenger<&Messenger::is_idle>,
    .arm = on_worker<&Worker::arm>,
    .flush = on_worker<&Worker::flush>,
    .abandon = on_messenger<&Messenger::abandon>,
};

}  // namespace
}  // namespace commlib::ucx

const commlib_plugin* commlib_plugin_entry() {
  using namespace commlib::ucx;
  static const commlib_plugin plugin = [] {
    undo_process_hooks();
    return commlib_plugin{COMMLIB_PLUGIN_ABI, probe, describe, &kTransport, nullptr, nullptr};
  }();
  return &plugin;
}
