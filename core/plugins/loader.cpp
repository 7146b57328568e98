#include "plugins/loader.h"

#include <dlfcn.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"

namespace commlib {
namespace {

Error unusable(const auto&... why) { return {COMMLIB_FAILED, cat(why...)}; }

std::string beside_library(const std::string& file) {
  Dl_info self = {};
  dladdr(reinterpret_cast<void*>(&load_plugin), &self);
  const std::string path = self.dli_fname ? self.dli_fname : "";
  return path.substr(0, path.rfind('/') + 1) + file;
}

}  // namespace

bool is_installed(const std::string& file) {
  return access(beside_library(file).c_str(), F_OK) == 0;
}

const commlib_plugin& open_plugin(const std::string& name) {
  if (name.empty() || name.find('/') != std::string::npos) throw unusable("that is not a name");
  return open_plugin_file(cat("libcommlib-", name, ".so"));
}

const commlib_plugin& open_plugin_file(const std::string& file) {
  const std::string path = beside_library(file);
  if (!is_installed(file)) throw unusable("it is not installed (no ", path, ")");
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
