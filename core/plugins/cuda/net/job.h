// The jobs of this process. NCCL does not say which communicator a connection is for, so its two
// ends use the newest job that they are both in.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "commlib/plugin_device.h"
#include "socket.h"

namespace commlib::net {

struct Job {
  explicit Job(const commlib_device_job& job);

  // "NCCL's connection from rank 1 (host1) to rank 0 (host0)"
  std::string link(size_t sender, size_t receiver) const;

  uint64_t id;
  Key key;
  Address address;
  int first_port, last_port;
  size_t streams;
  bool allow_clear;
  uint32_t member;
  std::vector<std::string> names;  // by member
};

using Jobs = std::vector<std::shared_ptr<const Job>>;

void add_job(const commlib_device_job& job);
void close_job(uint64_t id, uint32_t member);
// The open ones from the newest, and then the last that was closed: another library's
// communicators may go on making connections after commlib's have been closed.
Jobs usable_jobs();
// Whoever alters a Handle can choose among those jobs. So no stream is in clear while an open job
// wants encryption.
bool may_be_clear(const Job& job);

}  // namespace commlib::net
