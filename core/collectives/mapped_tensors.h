#pragma once

#include <vector>

#include "collectives/call.h"
#include "collectives/window.h"
#include "control/group.h"
#include "kernels/kernels.h"

namespace commlib {

// The tensors of the collective under way that the ranks of this host use directly, with no
// staging.
//
// A rank offers its input, its output or both before the agreement. If any has, the host's ranks
// open() this, and all of them must have finished with the tensors before any calls close().
class MappedTensors {
 public:
  // For Signature::offers.
  static constexpr unsigned kInput = 1, kOutput = 2;

  MappedTensors(PeerAccess& access, const Group& group, const Plan& plan, const KernelSet& kernels)
      : access_(access),
        group_(group),
        plan_(plan),
        kernels_(kernels),
        input_(access),
        output_(access) {}

  // Returns which tensors it has offered. One that is sent inline is not.
  unsigned offer(const Call& call, size_t inline_limit);
  // Once the plan is made.
  void open(const Call& call);
  // Whether a gather's input lies in its output, but not where it belongs, on any rank of the host.
  // Such a call has to be staged.
  bool has_misplaced_input(const Call& call) const;
  // Takes in the edges of the output that peers have written.
  void close(const Call& call);
  // Ends a call in which no peer has used a tensor, or will use one any more.
  void withdraw();
  // For all later calls too. All of the host's ranks do this together.
  void disable();
  // Ends a call that has failed.
  void revoke();

  bool is_open() const { return is_open_; }
  // This rank could not map a tensor that it needed, and has left that work undone.
  bool has_failed() const { return has_failed_; }
  std::span<const int> peers() const { return access_.peers(); }
  uint64_t progress_of_peers() const { return access_.progress_of_peers(); }

  // These are false for a rank of another host.
  bool has_input(int rank) const { return is_open_ && plan_.offers[rank] & kInput; }
  bool has_output(int rank) const { return is_open_ && plan_.offers[rank] & kOutput; }
  // Whether `user` reaches that tensor of `owner` directly.
  bool can_read(int user, int owner) const { return has_input(owner) && group_.is_near(user); }
  bool can_write(int user, int owner) const { return has_output(owner) && group_.is_near(user); }
  // Whether copy() moves the data from one rank to another.
  bool carries(int from, int to) const { return can_read(to, from) || can_write(from, to); }

  // A peer's tensor, which is mapped now if need be. Empty if that fails.
  const Window& input(int rank);
  const Window& output(int rank);
  // Returns whether all that peers offer is mapped.
  bool map_all();

  // These need map_all(). source() returns the part itself, or a copy in `scratch`.
  const std::byte* source(int rank, Part part, std::byte* scratch);
  void read(int rank, Part part, std::byte* to);
  void read(int rank, Part part, const View& to, size_t offset);
  void write(int rank, Part part, const std::byte* from);
  // Notes that a peer writes this part of this rank's output.
  void expect(Part part);
  // For a reduction of which `only_read` are the sources that belong to peers and are no targets.
  ReadHints hints(const Call& call, std::span<const std::byte* const> only_read) const;
  // Runs code that writes through output(), or reduces with hints().
  void write_to_peers(size_t bytes, auto body) {
    access_.write_to(peers(), body);
    used_bytes_ += bytes;
  }

  // Await the result before anything that was read from a peer leaves this rank. If a peer's call
  // has failed, only the error that follows ends the wait.
  auto confirmation(Call& call) {
    return call.fiber.until([this] { return !is_open_ || access_.is_valid(peers()); });
  }

  // For a collective that only moves data: the `round` of every part that it carries() to or from
  // this rank, and of the part that stays here.
  Task copy(Call& call, Part round, Scratch& scratch);

 private:
  // Where a part lies in its sender's input and in its receiver's output.
  struct Route {
    size_t from = 0, to = 0, size = 0;
  };

  Route route(const Call& call, int from, int to) const;
  size_t pushed_bytes(const Call& call, int from, int to, size_t size) const;
  Window open_window(int rank, const Offer& offer, std::byte* edges);
  std::byte* output_edges(int rank) const;

  PeerAccess& access_;
  const Group& group_;
  const Plan& plan_;
  const KernelSet& kernels_;
  PeerAccess::Grant input_, output_;
  std::vector<Window> inputs_, outputs_;  // by rank
  std::vector<Part> expected_;            // of those that reach into an edge
  size_t used_bytes_ = 0;
  bool is_open_ = false, has_failed_ = false, is_disabled_ = false;
  Copy reading_ = Copy::kPlain, writing_ = Copy::kPlain;
};

}  // namespace commlib
