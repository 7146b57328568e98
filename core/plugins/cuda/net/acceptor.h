#pragma once

#include <list>
#include <map>

#include "protocol.h"
#include "threads.h"

namespace commlib::net {

// A listening port, and a thread that authenticates the streams that arrive at it. All listeners of
// a process that have the same address and range of ports share one.
class Acceptor {
 public:
  // Its functions are called on the acceptor's thread.
  class Client {
   public:
    // Null unless it takes such a stream.
    virtual std::shared_ptr<const Job> job_for(const Preamble& preamble) = 0;
    virtual void take(const Preamble& preamble, Socket socket) = 0;
    virtual void fail(const Failure& failure) = 0;

   protected:
    ~Client() = default;
  };

  // The port is open for as long as it has a client. Returns its address.
  static Address add_client(const Job& job, const ListenerId& id, Client& client);
  static void remove_client(const ListenerId& id);

  explicit Acceptor(const Job& job);
  ~Acceptor();

 private:
  struct Unproven {
    Socket socket;
    Clock::time_point since;
    Preamble preamble = {};
    size_t received = 0;  // of the preamble
  };

  void serve();
  void accept_some();
  bool has_room() const;
  bool advance(Unproven& stream);

  Address address_;
  const Socket socket_;
  std::mutex mutex_;
  std::map<ListenerId, Client*> clients_;
  std::list<Unproven> unproven_;  // the oldest first
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

}  // namespace commlib::net
