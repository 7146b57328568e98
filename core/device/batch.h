#pragma once

#include <map>
#include <memory>
#include <vector>

namespace commlib {

// Messages that should be launched as one group. A device runs a group in rounds: the first message
// to and from each peer, then the second, and so on.
class Batch {
 public:
  // A message holds this until it has its place among the launches. So once the batch is closed,
  // a pointer expires when all that shared it have theirs.
  struct Share {
    std::shared_ptr<void> whole, round;
    std::weak_ptr<void> round_before;
  };

  Share add(int peer, bool is_send) {
    const size_t round = counts_[{peer, is_send}]++;
    if (round == rounds_.size()) rounds_.push_back(std::make_shared<char>());
    return {whole_, rounds_[round], round ? rounds_[round - 1] : nullptr};
  }

 private:
  std::shared_ptr<void> whole_ = std::make_shared<char>();
  std::vector<std::shared_ptr<void>> rounds_;
  std::map<std::pair<int, bool>, size_t> counts_;
};

}  // namespace commlib
