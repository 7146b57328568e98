// Access to the plugin that serves CUDA tensors.
#pragma once

#include "base/view.h"
#include "commlib/plugin_device.h"

namespace commlib {

// Loads it on first use. Throws COMMLIB_BAD_TYPE, with the reason, if it cannot work.
const commlib_device_table& device_plugin();

// Throws the plugin's failure. Returns false for COMMLIB_PENDING.
bool succeeded(commlib_status status);

// COMMLIB_NO_STREAM orders as the default stream does.
inline void* real_stream(void* stream) { return stream == COMMLIB_NO_STREAM ? nullptr : stream; }

}  // namespace commlib
