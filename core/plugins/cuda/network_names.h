#pragma once

#include <optional>
#include <set>
#include <string>

#include "commlib/plugin_device.h"

namespace commlib::cuda {

// The names to ask NCCL for, in turn. It tells nobody which network a communicator got, and left
// to itself falls back to its own sockets, in clear.
class NetworkNames {
 public:
  explicit NetworkNames(const commlib_device_route& route)
      : advice(route.advice), last_(route.network), site_plugins_(route.site_plugins) {}

  // An empty name leaves the choice to NCCL.
  std::optional<std::string> next();

  const std::string advice;

 private:
  const std::string last_, site_plugins_;
  std::set<std::string> tried_;
};

}  // namespace commlib::cuda
