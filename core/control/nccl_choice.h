// Which of NCCL's networks should carry this host's CUDA tensors to other hosts.
#pragma once

#include <string>

namespace commlib {

// The file of our network plugin for NCCL, beside libcommlib, and its name in NCCL.
inline constexpr const char* kNcclPluginFile = "commlib-nccl-net.so";
inline constexpr const char* kOwnNcclNetwork = "commlib";

struct NcclChoice {
  // As in NCCL_NET. Unless it is empty, NCCL fails rather than fall back to its own sockets.
  std::string name;
  // As in NCCL_NET_PLUGIN. If there are any, their networks come before `name`.
  std::string site_plugins;
  // The network, whether it is encrypted, and why it was chosen.
  std::string description;
  // For the error if NCCL does not have the network.
  std::string advice;
};

// From NCCL's variables and files, and the host's devices. It loads no library.
NcclChoice choose_nccl_network(bool encrypts);

}  // namespace commlib
