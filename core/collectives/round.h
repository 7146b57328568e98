#pragma once

#include <deque>
#include <vector>

#include "collectives/messages.h"

namespace commlib {

// Messages that are under way together, and memory for them. All are `expected`, so two ranks must
// post the messages between them in one order, and be about to. An empty one is not sent.
class Round {
 public:
  explicit Round(Transport& transport) : transport_(transport) {}

  // Starts the next round, which takes at most `room` bytes. Those of the last one stay valid.
  void begin(const Call& call, size_t room);
  std::byte* take(size_t size);

  void send(int peer, const std::byte* data, size_t size);
  // These return where the data will be: at `data`, or in the round's memory, or in `view` if that
  // is dense. Any other view gets a copy.
  const std::byte* receive(int peer, std::byte* data, size_t size);
  const std::byte* receive(int peer, size_t size) { return receive(peer, take(size), size); }
  const std::byte* receive(int peer, const View& view, Part part);

  const std::byte* source(const View& view, Part part) {
    const std::byte* piece = view.contiguous(part.offset, part.size);
    return piece ? piece : view.source(part.offset, part.size, take(part.size));
  }
  std::byte* target(const View& view, Part part) {
    std::byte* piece = view ? view.contiguous(part.offset, part.size) : nullptr;
    return piece ? piece : take(part.size);
  }

  bool is_complete(Call& call);
  // Await the result.
  auto completion(Call& call) {
    return call.fiber.until([this, &call] { return is_complete(call); });
  }

 private:
  struct PendingCopy {
    const View* view;
    Part part;
    const std::byte* data;
  };

  Transfer& next_transfer();

  Transport& transport_;
  uint64_t tag_ = 0;
  std::deque<Transfer> transfers_;  // they stay in place as it grows
  size_t posted_ = 0, completed_ = 0;
  std::vector<PendingCopy> pending_copies_;
  Scratch memory_[2];
  unsigned generation_ = 0;
  std::byte *free_ = nullptr, *end_ = nullptr;
};

}  // namespace commlib
