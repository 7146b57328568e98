#pragma once

#include "team.h"

namespace commlib::cuda {

// NCCL connects to other ranks when a call first needs an algorithm or a peer. A job whose key the
// team has launched before needs nothing new.
uint64_t launch_key(const commlib_job& job, int ranks);

// Queues the works' jobs on the team's stream: one collective, or any number of messages.
void launch_jobs(Team& team, std::span<const std::shared_ptr<Work>> works);

}  // namespace commlib::cuda
