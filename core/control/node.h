#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "control/connection_manager.h"
#include "control/failure_detector.h"
#include "control/gossip.h"
#include "control/job_info.h"
#include "control/multiplexer.h"
#include "control/status_server.h"
#include "control/tcp_stall_monitor.h"

namespace commlib {

// This process's control plane, shared by all of its communicators. Its thread maintains the
// control connections, sends heartbeats, and accepts connections. It never touches a tensor or an
// interpreter, so neither a transfer nor a busy program can delay it.
//
// Each member connects to the first living one at a distance of 1, 2, 4, ... and makes new
// connections as members depart. So the graph stays connected whichever members fail.
class Node {
 public:
  // Called with the node locked, on any thread.
  class Listener {
   public:
    virtual void on_event() {}
    // At each heartbeat interval, which is at most a second.
    virtual void on_tick() {}
    // Returns the number of the last collective entered, if `group` is the listener's.
    virtual std::optional<uint64_t> on_progress_probe(uint64_t /*group*/, uint64_t /*number*/) {
      return {};
    }

   protected:
    ~Listener() = default;
  };

  // Says what a member of a job is doing, as a JSON array of at most kMaxReport bytes.
  using Describe = std::string (*)(uint64_t job, int member, size_t depth);

  Node(JobInfo job, Log log, Describe describe);
  ~Node();

  const JobInfo& job() const { return job_; }
  // What the job's first communicator measured on this host, for those that are made from it.
  bool prefers_direct_reads() const { return prefers_direct_reads_; }
  void prefer_direct_reads() { prefers_direct_reads_ = true; }

  void subscribe(Listener& listener);
  void unsubscribe(Listener& listener);
  void publish(const MembershipEvent& event);
  std::vector<Gossip::Entry> about(uint64_t group) const;
  // What is known of all of `groups` at one moment.
  std::vector<MembershipEvent> snapshot(std::initializer_list<uint64_t> groups) const;
  // Why this process can no longer make connections, if so.
  Error failure() const;

  // See ConnectionManager. Listeners are notified of each delivery.
  void dial(int member, Purpose purpose, uint64_t channel);
  void send_memory(int member, uint64_t channel, Fd memory);
  void set_preamble(uint64_t channel, std::string preamble);
  ConnectionPtr take(int member, uint64_t channel);
  Fd take_memory(int member, uint64_t channel);
  void forget(uint64_t channel);
  Multiplexer& multiplexer() { return multiplexer_; }

 private:
  void run();
  void wake() const;
  void on_event(const MembershipEvent& event);
  void on_data_connection(int member, Connection& connection);
  void on_corruption(int member);
  void on_delivery();
  void notify();
  void repair_connections();
  void heartbeat(Seconds looked);
  void on_failure(const MembershipEvent& event);
  // The others have marked this member as lost.
  bool is_excluded() const { return gossip_.find(MembershipEvent::kLost, job_.me); }

  const JobInfo job_;
  const Log log_;
  std::atomic<bool> prefers_direct_reads_ = false;
  Fd wakeup_;
  // By member. The thread that finds a data connection corrupted may hold any lock.
  std::vector<std::atomic<bool>> is_corrupted_;
  std::atomic<bool> has_corruption_ = false;
  mutable std::mutex mutex_;
  LivenessClock clock_;
  Gossip gossip_;
  ConnectionManager connections_;
  TcpStallMonitor stall_monitor_;
  FailureDetector failure_detector_;
  StatusServer status_server_;
  Multiplexer multiplexer_;
  std::set<Listener*> listeners_;
  std::set<int> dialled_;
  Error failure_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace commlib
