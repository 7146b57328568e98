#pragma once

#include <string>

#include "commlib/plugin.h"

namespace commlib {

// Opens libcommlib-NAME.so beside this library, and never closes it. Throws the reason if it
// cannot.
const commlib_plugin& open_plugin(const std::string& name);
// The same, by the name of its file.
const commlib_plugin& open_plugin_file(const std::string& file);
bool is_installed(const std::string& file);
// Throws the reason if the plugin cannot work on this machine.
void probe_plugin(const commlib_plugin& plugin);
// Does both, and its error names the plugin.
const commlib_plugin& load_plugin(const std::string& name);

}  // namespace commlib
