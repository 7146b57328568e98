// NCCL's kernels wait for those of other ranks, and a device may run them one at a time. So all
// devices must launch the calls that they share in one order, whatever their communicators.
//
// The ranks of a call agree on its place with Skeen's algorithm for atomic multicast. Each proposes
// a time later than any that its device has seen, and the latest wins. A call is launched when no
// other on the device has, or can still get, an earlier time. A proposal holds up the device's
// later calls, so it must never wait for what a program has yet to do.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <thread>
#include <utility>

namespace commlib {

// One call's place among the launches on its device. Any thread may use it.
class LaunchTicket {
 public:
  explicit LaunchTicket(int device);
  LaunchTicket(const LaunchTicket&) = delete;
  ~LaunchTicket() { end(); }

  // Notes that it comes after the others that this thread has submitted.
  void submit();
  // Whether those are decided. To keep their order, propose only then.
  bool are_earlier_decided() const;
  // Neither this call nor any later one comes after those any more.
  void pass_earlier();
  // The same for all that this thread has submitted, on any device.
  static void pass_all();

  // `id` breaks ties, and is the same on all ranks.
  uint64_t propose(uint64_t id);
  void withdraw();
  void decide(uint64_t time);
  // Once it is decided: whether it comes right after `other`, or first if that is null.
  bool follows(const LaunchTicket* other) const;
  // Call it once the call is launched, or never will be.
  void end();

 private:
  struct Order;
  struct Orders;
  using Submissions = std::list<LaunchTicket*>;
  using Places = std::multimap<std::pair<uint64_t, uint64_t>, LaunchTicket*>;  // by time and id

  static Order& order_of(int device);
  void leave_submissions();

  Order& order_;
  bool has_place_ = false;
  std::thread::id submitter_;  // while it is among the submissions
  Submissions::iterator submission_;
  Places::iterator place_;
};

}  // namespace commlib
