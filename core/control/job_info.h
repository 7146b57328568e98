#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"
#include "commlib/commlib.h"
#include "control/hmac.h"
#include "control/network.h"
#include "control/socket.h"

namespace commlib {

// A process of the job. Its id is its index in the roster, whatever ranks it has.
struct Member {
  int host;         // the lowest id on its host
  Address address;  // where this process reaches it
  // For people only. The name has nothing that JSON or a terminal would take for more than text.
  std::string host_name = {};
  int pid = 0;
};

// What the processes settled when they met. It never changes afterwards.
struct JobInfo {
  uint64_t id = 0;  // tells this meeting from all others, and is no secret
  int me = 0;
  std::vector<Member> members;
  Digest key = {};
  Seconds heartbeat_timeout = 0;  // the longest that any member set
  bool shared_memory = true;      // between the members of one host
  bool oversubscribed = false;    // this host has more members than cores for them
  bool fast_cma = true;           // as all members of this host say
  std::vector<Fd> listeners;
  std::unique_ptr<Network> network;  // if there is one, it takes the place of TCP
};

// How users know a job.
std::string job_name(uint64_t job);

// Meets the other processes through the caller's allgather.
JobInfo bootstrap(const commlib_config& config);

}  // namespace commlib
