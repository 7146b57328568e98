#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"
#include "commlib/commlib.h"
#include "control/device_network.h"
#include "control/network.h"
#include "control/socket.h"
#include "tls/keys.h"

namespace commlib {

// A process of the job. Its id is its index in JobInfo::members, whatever ranks it has.
struct Member {
  int host;         // the lowest id on its host
  Address address;  // where this process reaches it
  // For display only. The name has nothing that JSON or a terminal would take for more than text.
  std::string host_name = {};
  int pid = 0;
  uint64_t device_network = 0;  // its DeviceNetwork::kind
};

// What the processes agreed on at start-up. It never changes afterwards.
struct JobInfo {
  uint64_t id = 0;  // unique to this commlib_create, and not secret
  int me = 0;
  std::vector<Member> members;
  Digest key = {};
  Seconds heartbeat_timeout = 0;    // the longest that any member set
  bool encrypts_data = true;        // control connections are encrypted regardless
  bool shared_memory = true;        // between the members of one host
  bool oversubscribed = false;      // this host has more members than cores for them
  bool has_seccomp_filter = false;  // on any member of this host
  std::vector<Fd> listeners;
  std::unique_ptr<Network> network;  // if there is one, it takes the place of TCP
  std::unique_ptr<DeviceNetwork> device_network;
};

// The job's name in `commlib status`.
std::string job_name(uint64_t job);

// Exchanges addresses and settings with the other processes, through the caller's allgather.
JobInfo bootstrap(const commlib_config& config);

}  // namespace commlib
