#pragma once

#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "control/desk.h"
#include "control/gossip.h"
#include "control/inquest.h"
#include "control/roster.h"
#include "control/switchboard.h"
#include "control/wiretap.h"

namespace commlib {

// This process's presence in the job, shared by all of its communicators. Its thread keeps the
// control links, beats on them, and answers calls. It never touches a tensor or an interpreter, so
// neither a transfer nor a busy program can delay it.
//
// Each member links to the first living one at a distance of 1, 2, 4, ... and makes new links
// as members depart. So the links stay connected whoever is lost.
class Node {
 public:
  // Called with the node locked, on any thread.
  class Listener {
   public:
    virtual void on_news() = 0;
    // Returns the number of the last collective entered, if `group` is the listener's.
    virtual std::optional<uint64_t> on_roll_call(uint64_t group, uint64_t number) = 0;

   protected:
    ~Listener() = default;
  };

  // Says what a member of a job is doing, as a JSON array of at most kMaxReport bytes.
  using Describe = std::string (*)(uint64_t job, int member, size_t depth);

  Node(Roster roster, Log log, Describe describe);
  ~Node();

  const Roster& roster() const { return roster_; }

  void subscribe(Listener& listener);
  void unsubscribe(Listener& listener);
  void publish(const Fact& fact);
  std::vector<Gossip::Entry> about(uint64_t group) const;
  // What is known of all of `groups` at one moment.
  std::vector<Fact> snapshot(std::initializer_list<uint64_t> groups) const;
  // Why this process can no longer make connections, if so.
  Error failure() const;

  // See Switchboard. Listeners hear of each delivery.
  void dial(int member, Purpose purpose, uint64_t channel, Fd attachment = {});
  void introduce(uint64_t channel, std::string card);
  Fd take(int member, uint64_t channel);
  void forget(uint64_t channel);

 private:
  void run();
  void wake() const;
  void on_news(const Fact& fact);
  void notify();
  void mend_links();
  void beat(Seconds looked);
  void on_loss(const Fact& fact);
  // The others have given this member up.
  bool is_out() const { return gossip_.find(Fact::kLost, roster_.me); }

  const Roster roster_;
  const Log log_;
  mutable std::mutex mutex_;
  Pulse pulse_;
  Gossip gossip_;
  Switchboard switchboard_;
  Wiretap wiretap_;
  Inquest inquest_;
  Desk desk_;
  std::set<Listener*> listeners_;
  std::set<int> dialled_;
  Error failure_;
  bool stopping_ = false;
  Fd wakeup_;
  std::thread thread_;
};

}  // namespace commlib
