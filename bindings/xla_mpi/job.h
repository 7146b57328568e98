// The communicators that carry XLA's CPU collectives, and the first failure among them.
#pragma once

#include <commlib/commlib.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace commlib::xla_mpi {

struct Failure {
  commlib_status status;
  std::string message;
  std::vector<int32_t> ranks = {};
  std::string reason = {};  // as in commlib_error
};

// Throws the Failure of a call of the C API.
void check(commlib_status status);

// The processes of one of XLA's communicators.
struct Group {
  std::vector<int32_t> ranks;  // in the job, in XLA's order
  int32_t position;            // of this process among them
  int32_t tag;                 // of its messages; a hash of `ranks`
  bool awaits_warm_up;         // its next collective only tells XLA of the group
  commlib_comm* comm = nullptr;

  int size() const { return static_cast<int>(ranks.size()); }
};

struct Message {
  bool is_send;
  const Group* group;
  int peer;  // its position in the group
  void* data;
  int64_t bytes;
};

class Job {
 public:
  // The process has one, which is never destroyed: XLA's threads may outlive static objects.
  static Job& get();

  // `world` must never be destroyed. `keep_interrupt` runs when a signal handler has ended a wait.
  void attach(commlib_comm* world, double timeout, void (*keep_interrupt)());
  int32_t rank() const { return commlib_rank(world_); }
  int32_t size() const { return commlib_size(world_); }

  // XLA names a new communicator only by the id of its first device and this process's position,
  // so the ranks must be declared just before it asks.
  void declare(std::vector<int32_t> ranks, int first_device);
  Group& take_declared(int first_device, int position);

  // Connects at the group's first collective, since a rank may compile a program and never run it.
  commlib_comm* communicator(Group& group);
  // Involves only the peers of `messages`. Even after a failure, no buffer is still in use.
  void exchange(std::span<const Message> messages);

  // XLA abandons the rest of a program after a failure, so no later call could be matched with the
  // right partner. The first failure therefore breaks every group, on every rank.
  void fail(Failure failure);
  bool has_failed() const { return has_failed_; }
  std::optional<Failure> failure();
  void close();

 private:
  struct Declaration {
    std::vector<int32_t> ranks;
    int first_device;
  };

  void await_members(const Group& group);
  void find_first_cause(Failure& failure);

  commlib_comm* world_ = nullptr;
  commlib_options options_ = {};
  void (*keep_interrupt_)() = nullptr;
  std::atomic<bool> has_failed_ = false;

  std::mutex mutex_;  // guards what follows, and each group's `comm`
  std::optional<Declaration> declared_;
  std::deque<Group> groups_;
  std::optional<Failure> failure_;
};

}  // namespace commlib::xla_mpi
