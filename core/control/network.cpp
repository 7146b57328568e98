#include "control/network.h"

#include "base/error.h"
#include "plugins/loader.h"

namespace commlib {
namespace {

void log_for_plugin(const void* context, int32_t level, const char* message) {
  const Log& log = *static_cast<const Log*>(context);
  if (level <= COMMLIB_LOG_WARNING) return log.warning(message);
  level == COMMLIB_LOG_INFO ? log.info(message) : log.debug(message);
}

void throw_if_refused(const char* reason) {
  if (reason) throw Error{COMMLIB_FAILED, reason};
}

}  // namespace

const commlib_transport_table& load_transport() {
  const commlib_transport_table* table = load_plugin(kNetworkPlugin).transport;
  if (!table) throw Error{COMMLIB_FAILED, cat("the ", kNetworkPlugin, " plugin has no transport")};
  return *table;
}

Network::Network(const commlib_config& config, commlib_scope scope, const std::string& devices)
    : table(load_transport()), log(config) {
  const commlib_network_config wanted = {
      scope, devices.c_str(),   config.size,     config.address, log_for_plugin,
      &log,  config.first_port, config.last_port};
  throw_if_refused(table.open_network(&wanted, &handle_));
}

Network::Worker Network::open_worker(const commlib_worker_config& config) const {
  commlib_worker* worker = nullptr;
  throw_if_refused(table.open_worker(handle_, &config, &worker));
  return {worker, table.close_worker};
}

std::string Network::address_of(const Worker& worker) const {
  size_t size = 0;
  const void* address = table.address(worker.get(), &size);
  return {static_cast<const char*>(address), size};
}

}  // namespace commlib
