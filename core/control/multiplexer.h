#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "control/shared_connection.h"

namespace commlib {

// A node's shared connections, one for each member, and the thread that serves them while no
// caller does. Thread-safe.
class Multiplexer {
 public:
  // The ConnectionManager's channel for these connections. A communicator's id is odd.
  static constexpr uint64_t kChannel = 2;

  ~Multiplexer();

  // It has no socket until adopt(), and lasts as long as this object.
  SharedConnection& connection_to(int member);
  void adopt(int member, ConnectionPtr connection);
  // Ends the stream `channel` to every member, for good.
  void forget(uint64_t channel);

 private:
  void run();
  void serve(std::vector<pollfd>& fds);
  std::vector<SharedConnection*> connections();

  std::mutex mutex_;
  ForgottenChannels forgotten_;
  Fd wakeup_;
  std::map<int, SharedConnection> connections_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace commlib
