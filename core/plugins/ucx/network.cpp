#include "network.h"

#include <ifaddrs.h>
#include <netdb.h>

#include <cstdlib>
#include <stdexcept>
#include <string_view>

namespace commlib::ucx {
namespace {

// Empty if no interface has that address.
std::string interface_of(std::string_view address) {
  if (address.starts_with("127.")) return "lo";
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry; entry = entry->ifa_next) {
    char text[NI_MAXHOST];
    if (!entry->ifa_addr) continue;
    const socklen_t size =
        entry->ifa_addr->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    if (getnameinfo(entry->ifa_addr, size, text, sizeof text, nullptr, 0, NI_NUMERICHOST) == 0 &&
        address == text) {
      return entry->ifa_name;
    }
  }
  return {};
}

// Left to itself UCX listens on every interface, and may pick one that leads nowhere.
std::string devices_for(const commlib_network_config& config) {
  if (const char* given = std::getenv("UCX_NET_DEVICES")) {
    return config.scope == COMMLIB_FABRIC_ONLY ? config.devices : given;
  }
  if (config.scope == COMMLIB_ONE_HOST) return "lo";
  std::string devices = config.devices;
  const std::string interface =
      config.scope == COMMLIB_ANY_NETWORK ? interface_of(config.address) : "";
  if (!interface.empty()) devices += (devices.empty() ? "" : ",") + interface;
  if (devices.empty()) {
    throw std::runtime_error(std::string("no RDMA port is active, and no interface has ") +
                             config.address);
  }
  return devices;
}

}  // namespace

void check(ucs_status_t status, const std::string& action) {
  if (status == UCS_OK) return;
  throw std::runtime_error("UCX could not " + action + ": " + LogCapture::explain(status));
}

Network::Network(const commlib_network_config& config) : log_{config.log, config.context} {
  const LogCapture capture(log_, COMMLIB_LOG_WARNING);
  const SignalsBlocked blocked;
  ucp_config_t* read = nullptr;
  check(ucp_config_read(nullptr, nullptr, &read), "read its settings");
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> settings(read, ucp_config_release);
  // The user's variables win.
  const auto set_default = [&](const std::string& name, const std::string& value) {
    if (std::getenv(("UCX_" + name).c_str())) return;
    check(ucp_config_modify(read, name.c_str(), value.c_str()), "take the setting " + name);
  };

  const auto set_shm_default = [&](const std::string& name, const std::string& value) {
    const auto is_set = [&](const char* prefix) { return std::getenv((prefix + name).c_str()); };
    if (!is_set("UCX_SYSV_") && !is_set("UCX_POSIX_")) set_default("MM_" + name, value);
  };

  const std::string devices = devices_for(config);
  check(ucp_config_modify(read, "NET_DEVICES", devices.c_str()), "take the devices " + devices);
  if (config.first_port) {
    set_default("TCP_PORT_RANGE",
                std::to_string(config.first_port) + "-" + std::to_string(config.last_port));
  }
  // Each segment is a system call. The default, 8 KiB, halves the speed of large messages.
  if (!std::getenv("UCX_TCP_RX_SEG_SIZE")) set_default("TCP_TX_SEG_SIZE", "64K");
  if (config.scope == COMMLIB_ONE_HOST) {
    // Without this, endpoints that can be closed by force would not use shared memory.
    set_shm_default("ERROR_HANDLING", "y");
    // UCX's queue of 256 buffers of 8 KiB is twice a second-level cache, and always cold.
    set_shm_default("FIFO_SIZE", "32");
    set_shm_default("SEG_SIZE", "16512");  // 16 KiB and the headers
    set_shm_default("RX_BUFS_GROW", "64");
  } else {
    // Ranks with different host ids may be on one machine, and must still not share memory.
    set_default("TLS", "^sm");
  }

  ucp_params_t params = {};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED |
                      UCP_PARAM_FIELD_ESTIMATED_NUM_EPS | UCP_PARAM_FIELD_NAME;
  params.features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  params.mt_workers_shared = 1;
  params.estimated_num_eps = config.size;
  params.name = "commlib";
  check(ucp_init(&params, read, &context_), "start on " + devices);
  log_(COMMLIB_LOG_INFO, std::string("UCX ") + ucp_get_version_string() + " on " + devices);
}

Network::~Network() {
  const LogCapture capture(log_, COMMLIB_LOG_DEBUG);
  ucp_cleanup(context_);
}

}  // namespace commlib::ucx
