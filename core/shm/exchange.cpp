#include "shm/exchange.h"

#include <algorithm>
#include <cstring>

#include "base/processor.h"

namespace commlib {

ShmExchange::ShmExchange(const Segment& segment, const Notifier& notifier, int rank, int ranks,
                         bool oversubscribed, const Tuning& tuning)
    : Exchange(ranks,
               Tuning::either(tuning.shm_inline,
                              oversubscribed ? thresholds::share(thresholds::kShmInlineTotal, ranks)
                                             : thresholds::kShmInline)),
      segment_(segment),
      notifier_(notifier),
      rank_(rank),
      ranks_(ranks),
      spins_(oversubscribed ? 0 : 32) {}

std::byte* ShmExchange::prepare(size_t size) {
  size_ = size;
  return size <= sizeof tiny_ ? tiny_ : next();
}

bool ShmExchange::publish(Call& call) {
  ++step_;
  arrived_ = 0;
  buffer(rank_, step_).step.store(step_);
  for (int r = 0; r < ranks_; ++r) notifier_.notify_if_awaited(segment_.slot(r).wake_flag, rank_);
  // A peer in step is moments away, and not worth a trip through the driver.
  for (int spin = spins_; spin && !all_arrived(call); --spin) relax();
  return all_arrived(call);
}

Task ShmExchange::run(Call& call, Signature signature) {
  records[rank_] = {signature, {prepare(size_), size_}};
  StepBuffer& mine = buffer(rank_, step_ + 1);
  mine.size = static_cast<uint32_t>(size_);
  mine.signature = signature;
  std::memcpy(mine.tiny, tiny_, sizeof tiny_);
  if (!publish(call)) return collect_when_all_arrive(call);
  collect();
  return {};
}

Task ShmExchange::collect_when_all_arrive(Call& call) {
  co_await call.fiber.until([&] { return all_arrived(call); });
  collect();
}

void ShmExchange::collect() {
  // The peers have finished with the other buffer, and the next payload is likely as long as this
  // one. Take those lines back while the caller is busy.
  const size_t likely = size_ > sizeof tiny_ ? std::min(size_, thresholds::kShmInline) : 0;
  for (size_t at = 0; at < likely; at += 64) prefetch_for_writing(next() + at);
  for (int r = 0; r < ranks_; ++r) {
    StepBuffer& theirs = buffer(r, step_);
    if (r != rank_) records[r] = {theirs.signature, {theirs.place_for(theirs.size), theirs.size}};
  }
}

std::vector<int> ShmExchange::absent() const {
  std::vector<int> ranks;
  for (int r = 0; r < ranks_; ++r) {
    if (!has_arrived(r)) ranks.push_back(r);
  }
  return ranks;
}

}  // namespace commlib
