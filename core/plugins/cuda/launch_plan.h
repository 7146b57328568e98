#pragma once

#include "nccl_comm.h"

namespace commlib::cuda {

// NCCL connects to other ranks when a call first needs an algorithm or a peer. A command whose key
// the communicator has launched before needs nothing new.
uint64_t launch_key(const commlib_command& command, int ranks);

// Queues the works' commands on the communicator's stream: one collective, or any number of
// messages.
void launch_commands(NcclComm& nccl, std::span<const std::shared_ptr<Work>> works);

}  // namespace commlib::cuda
