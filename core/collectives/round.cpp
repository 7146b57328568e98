#include "collectives/round.h"

namespace commlib {

void Round::begin(const Call& call, size_t room) {
  tag_ = kCollectiveTag | call.route();
  free_ = memory_[++generation_ % 2].reserve(room);
  end_ = free_ + room;
  posted_ = completed_ = 0;
  pending_copies_.clear();
}

std::byte* Round::take(size_t size) {
  const size_t lines = (size + 63) / 64 * 64;
  if (lines > static_cast<size_t>(end_ - free_)) {
    throw Error{COMMLIB_FAILED, "an algorithm needs more memory than it set aside"};
  }
  return std::exchange(free_, free_ + lines);
}

Transfer& Round::next_transfer() {
  if (posted_ == transfers_.size()) transfers_.emplace_back();
  return transfers_[posted_++];
}

void Round::send(int peer, const std::byte* data, size_t size) {
  if (size) post_send(transport_, next_transfer(), peer, tag_, data, size, true, true);
}

const std::byte* Round::receive(int peer, std::byte* data, size_t size) {
  if (size) post_receive(transport_, next_transfer(), peer, tag_, data, size, true);
  return data;
}

const std::byte* Round::receive(int peer, const View& view, Part part) {
  const std::byte* data = receive(peer, target(view, part), part.size);
  if (view && !view.dense()) pending_copies_.push_back({&view, part, data});
  return data;
}

bool Round::is_complete(Call& call) {
  for (; completed_ < posted_; ++completed_) {
    if (transfers_[completed_].done) continue;
    call.awaited = transfers_[completed_].peer;
    return false;
  }
  for (const auto& [view, part, data] : pending_copies_) view->write(part.offset, part.size, data);
  pending_copies_.clear();
  return true;
}

}  // namespace commlib
