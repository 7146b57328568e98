#pragma once

#include <memory>
#include <string>

#include "base/log.h"
#include "commlib/plugin_transport.h"

namespace commlib {

// The one plugin that offers a transport.
inline constexpr const char* kNetworkPlugin = "ucx";

// Throws the reason if the plugin cannot be used.
const commlib_transport_table& load_transport();

// The plugin's network, open for one job. Its functions throw the plugin's reason for a failure.
class Network {
 public:
  using Worker = std::unique_ptr<commlib_worker, void (*)(commlib_worker*)>;

  Network(const commlib_config& config, commlib_scope scope, const std::string& devices);
  ~Network() { table.close_network(handle_); }
  Network(const Network&) = delete;

  // It must not outlive the network.
  Worker open_worker(const commlib_worker_config& config) const;
  std::string address_of(const Worker& worker) const;

  const commlib_transport_table& table;
  const Log log;

 private:
  commlib_network* handle_ = nullptr;
};

}  // namespace commlib
