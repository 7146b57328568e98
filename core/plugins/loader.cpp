#include "plugins/loader.h"

#include <dlfcn.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"

namespace commlib {

const commlib_plugin& open_plugin(const std::string& name) {
  const auto unusable = [](const auto&... why) { return Error{COMMLIB_FAILED, cat(why...)}; };
  if (name.empty() || name.find('/') != std::string::npos) throw unusable("that is not a name");
  Dl_info self = {};
  dladdr(reinterpret_cast<void*>(&load_plugin), &self);
  std::string path = self.dli_fname ? self.dli_fname : "";
  path = cat(path.substr(0, path.rfind('/') + 1), "libcommlib-", name, ".so");
  if (access(path.c_str(), F_OK) != 0) throw unusable("it is not installed (no ", path, ")");

  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw unusable(dlerror());
  const auto entry =
      reinterpret_cast<decltype(&commlib_plugin_entry)>(dlsym(library, "commlib_plugin_entry"));
  const commlib_plugin* plugin = entry ? entry() : nullptr;
  if (!plugin) throw unusable(path, " has no commlib_plugin_entry");
  if (plugin->abi != COMMLIB_PLUGIN_ABI) {
    throw unusable("it has ABI version ", plugin->abi, ", but this libcommlib needs ",
                   COMMLIB_PLUGIN_ABI, "; install the two from the same release");
  }
  return *plugin;
}

void probe_plugin(const commlib_plugin& plugin) {
  if (const char* reason = plugin.probe()) throw Error{COMMLIB_FAILED, reason};
}

const commlib_plugin& load_plugin(const std::string& name) try {
  const commlib_plugin& plugin = open_plugin(name);
  probe_plugin(plugin);
  return plugin;
} catch (const Error& error) {
  throw Error{COMMLIB_FAILED, cat("the ", name, " plugin cannot be used: ", error.message)};
}

}  // namespace commlib
