#pragma once

#include <ucp/api/ucp.h>

#include <memory>
#include <string>

#include "process_hooks.h"

namespace commlib::ucx {

// Throws unless an attempt to `action` went well.
void check(ucs_status_t status, const std::string& action);

// A UCP context, confined to the devices that the job's scope calls for.
class Network {
 public:
  explicit Network(const commlib_network_config& config);
  ~Network();
  Network(const Network&) = delete;

  ucp_context_h context() const { return context_; }
  const Log& log() const { return log_; }

 private:
  const Log log_;
  ucp_context_h context_ = nullptr;
};

}  // namespace commlib::ucx
