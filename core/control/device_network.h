#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "commlib/plugin_device.h"
#include "control/nccl_choice.h"

namespace commlib {

struct JobInfo;

// One job's network for CUDA tensors. If it is our plugin for NCCL, this hands it the job's key.
// Any thread may use it.
class DeviceNetwork {
 public:
  DeviceNetwork(const commlib_config& config, bool one_host);
  DeviceNetwork(const DeviceNetwork&) = delete;
  ~DeviceNetwork() {
    if (plugin_) plugin_->close_job(job_.id, job_.member);
  }

  // Equal on hosts whose choices can reach each other.
  uint64_t kind();
  // It must come before the process first uses NCCL, which looks for a plugin only then. Only the
  // first call does anything.
  void open(const JobInfo& job);
  // After that.
  const NcclChoice& choice() const { return *choice_; }
  // Why one of the plugin's connections has just failed, if one has.
  std::string recent_failure() const { return plugin_ ? plugin_->recent_failure() : ""; }

 private:
  void choose();

  const std::string address_;
  const bool encrypts_;
  commlib_device_job job_ = {};
  std::once_flag choosing_, opening_;
  std::optional<NcclChoice> choice_;
  const commlib_device_network_table* plugin_ = nullptr;
};

}  // namespace commlib
