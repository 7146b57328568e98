#include "network_names.h"

#include <dlfcn.h>

#include <algorithm>
#include <mutex>
#include <sstream>
#include <vector>

namespace commlib::cuda {
namespace {

// Far beyond the newest. Every version of a plugin's table starts with its name.
constexpr int kLastTableVersion = 32;

// A plugin may rename itself as it starts, and NCCL may go by either name. So this returns all that
// it has ever had, and never closes the plugin.
std::vector<std::string> names_in(const std::string& plugins) {
  static std::mutex mutex;
  static auto& names = *new std::vector<std::string>;
  const std::lock_guard lock(mutex);
  std::istringstream list(plugins);
  for (std::string plugin; std::getline(list, plugin, ',');) {
    void* library = dlopen(plugin.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library)
      library = dlopen(("libnccl-net-" + plugin + ".so").c_str(), RTLD_NOW | RTLD_LOCAL);
    for (int version = kLastTableVersion; library && version > 0; --version) {
      const std::string symbol = "ncclNetPlugin_v" + std::to_string(version);
      const auto* name = static_cast<const char* const*>(dlsym(library, symbol.c_str()));
      if (name && *name && **name && !std::ranges::count(names, *name)) names.push_back(*name);
    }
  }
  return names;
}

}  // namespace

std::optional<std::string> NetworkNames::next() {
  auto names = site_plugins_.empty() ? std::vector<std::string>() : names_in(site_plugins_);
  names.push_back(last_);
  for (const std::string& name : names) {
    if (tried_.insert(name).second) return name;
  }
  return {};
}

}  // namespace commlib::cuda
