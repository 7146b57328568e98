// NCCL's kernels wait for those of other ranks, and a device may run them one at a time. So all
// devices must launch the calls that they share in one order, whatever their communicators.
//
// The ranks of a call agree on its place with Skeen's algorithm for atomic multicast. Each proposes
// a time later than any that its device has seen, and the latest wins. A call is launched when no
// other on the device has, or can still get, an earlier time. Ranks propose only once all have made
// the call, so a proposal is soon decided.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <thread>
#include <utility>

namespace commlib {

// One call's place among the launches on its device. Any thread may use it.
class LaunchTurn {
 public:
  enum Stage { kSubmitted, kProposed, kDecided, kOver };

  explicit LaunchTurn(int device);
  LaunchTurn(const LaunchTurn&) = delete;
  ~LaunchTurn() { end(); }

  // Notes that it comes after the others that this thread has submitted.
  void submit();
  // The least stage among those. To keep that order, propose only once they are decided.
  Stage stage_of_earlier() const;

  // `id` breaks ties, and is the same on all ranks.
  uint64_t propose(uint64_t id);
  void decide(uint64_t time);
  // Once it is decided: whether it comes right after `other`, or first if that is null.
  bool follows(const LaunchTurn* other) const;
  // It is launched, or never will be.
  void end();

 private:
  struct Order;
  using Submissions = std::list<LaunchTurn*>;
  using Places = std::multimap<std::pair<uint64_t, uint64_t>, LaunchTurn*>;  // by time and id

  static Order& order_of(int device);

  Order& order_;
  Stage stage_ = kSubmitted;
  std::thread::id submitter_;
  Submissions::iterator submission_;  // if it has a submitter
  Places::iterator place_;            // from the proposal on
};

}  // namespace commlib
