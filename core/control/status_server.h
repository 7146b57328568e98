#pragma once

#include <poll.h>

#include <list>
#include <string>
#include <vector>

#include "control/gossip.h"
#include "control/job_info.h"

namespace commlib {

// Answers `commlib status`, for this process's own user, at the abstract Unix socket
// commlib-status-UID-JOB-MEMBER. A client sends one Query, and gets lines of JSON: the members
// as this one knows them, and then each one's report as it comes. Not thread-safe.
class StatusServer {
 public:
  StatusServer(const JobInfo& job, Gossip& gossip) : job_(job), gossip_(gossip) {}

  // Throws if it cannot, and then stays closed.
  void open();
  void deliver(uint64_t query_id, int member, std::string_view report);

  void add_poll_fds(std::vector<pollfd>& fds) const;
  void handle(const pollfd* fds, size_t count);

 private:
  struct Query {
    char magic[8];
    uint32_t version;
    uint32_t depth;  // the finished calls to report for each communicator
  };
  struct Client {
    Fd socket;
    Seconds deadline;  // for sending the query
    Query query = {};
    size_t received = 0;
    uint64_t query_id = 0;
    std::string outgoing = {};
  };

  void accept_client();
  bool serve(Client& client, short events);
  bool answer(Client& client);
  std::string overview() const;

  const JobInfo& job_;
  Gossip& gossip_;
  Fd listener_;
  Seconds paused_until_ = 0;  // while out of descriptors
  std::list<Client> clients_;
  uint64_t last_query_id_ = 0;
};

}  // namespace commlib
