#include "control/nccl_choice.h"

#include <dlfcn.h>
#include <pwd.h>
#include <strings.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <vector>

#include "base/text.h"

namespace commlib {
namespace {

constexpr const char* kDefaultNcclPlugin = "libnccl-net.so";
constexpr const char* kClearSocketsAdvice = "NCCL_NET=Socket sends CUDA tensors in clear";

std::string users_nccl_file() {
  if (const char* named = std::getenv("NCCL_CONF_FILE"); named && *named) return named;
  passwd entry, *found = nullptr;
  char strings[4096];
  getpwuid_r(getuid(), &entry, strings, sizeof strings, &found);
  return found ? cat(found->pw_dir, "/.nccl.conf") : "";
}

// As NCCL reads it: the environment comes first, and then the first line that sets it.
std::string nccl_setting(const std::string& name) {
  if (const char* value = std::getenv(name.c_str())) return printable(value, 1024);
  for (const std::string& path : {users_nccl_file(), std::string("/etc/nccl.conf")}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with(name + "=")) return printable(line.substr(name.size() + 1), 1024);
    }
  }
  return {};
}

// With RTLD_NOLOAD, the loader reports an error only if its search finds no such file.
bool can_load(const char* library) {
  dlerror();
  void* const loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return loaded ? !dlclose(loaded) : !dlerror();
}

bool is_own_plugin_loaded() {
  void* const loaded = dlopen(kDefaultNcclPlugin, RTLD_LAZY | RTLD_NOLOAD);
  const bool is_own = loaded && dlsym(loaded, "commlib_plugin_entry");
  if (loaded) dlclose(loaded);
  return is_own;
}

std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder) {
  std::error_code absent;
  return {std::filesystem::directory_iterator(folder, absent), {}};
}

std::string first_line(const std::filesystem::path& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

// A container may see its host's ports in sysfs, but lack their device files.
bool can_nccl_use_rdma() {
  if (std::atoi(nccl_setting("NCCL_IB_DISABLE").c_str())) return false;
  const std::filesystem::path ports = "/sys/class/infiniband";
  for (const auto& verbs : entries_of("/sys/class/infiniband_verbs")) {
    if (access(("/dev/infiniband" / verbs.filename()).c_str(), R_OK | W_OK) != 0) continue;
    for (const auto& port : entries_of(ports / first_line(verbs / "ibdev") / "ports")) {
      const std::string link = first_line(port / "link_layer");
      if (first_line(port / "state") == "4: ACTIVE" && (link == "InfiniBand" || link == "Ethernet"))
        return can_load("libibverbs.so.1");
    }
  }
  return false;
}

NcclChoice own_network(bool encrypts, const std::string& reason) {
  return {kOwnNcclNetwork, "",
          cat("commlib's network plugin, ", encrypts ? "encrypted" : "in clear", " (", reason, ")"),
          cat("NCCL looks for its plugin only once, and only if NCCL_NET_PLUGIN is not set: call "
              "commlib.init() before this process first uses NCCL. ",
              kClearSocketsAdvice)};
}

}  // namespace

NcclChoice choose_nccl_network(bool encrypts) {
  if (const std::string named = nccl_setting("NCCL_NET"); !named.empty()) {
    const std::string reason = "NCCL_NET names it";
    if (!strcasecmp(named.c_str(), kOwnNcclNetwork)) return own_network(encrypts, reason);
    return {named, "",
            cat("its network '", named, "', which commlib does not encrypt (", reason, ")"),
            "Change or unset NCCL_NET"};
  }
  const bool has_own = is_own_plugin_loaded();
  if (!encrypts) {
    const std::string reason = ", in clear (encryption is off)";
    // An earlier job has loaded ours, which NCCL would prefer.
    if (has_own) return {"Socket", "", "its own sockets" + reason, ""};
    return {"", "", "the network that it chooses itself" + reason, ""};
  }
  std::string plugins = nccl_setting("NCCL_NET_PLUGIN");
  if (plugins.empty() && !has_own && can_load(kDefaultNcclPlugin)) plugins = kDefaultNcclPlugin;
  if (!plugins.empty()) {
    return {"IB", plugins,
            cat("the site's plugin '", plugins, "' or else RDMA, which commlib does not encrypt"),
            cat("NCCL finds no RDMA port, and no device for the site's plugin '", plugins,
                "'. For commlib's encrypted TCP, set NCCL_NET=commlib, and unset NCCL_NET_PLUGIN. ",
                kClearSocketsAdvice)};
  }
  if (can_nccl_use_rdma()) {
    return {"IB", "", "RDMA, which commlib does not encrypt (this host has an active port)",
            "NCCL cannot use this host's RDMA ports: see NCCL_IB_HCA. For commlib's encrypted TCP, "
            "set NCCL_NET=commlib"};
  }
  return own_network(true, "NCCL has no RDMA port on this host");
}

}  // namespace commlib
