#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace commlib {

struct Range {
  size_t begin = 0, end = 0;

  size_t size() const { return end - begin; }
  bool contains(Range other) const { return begin <= other.begin && other.end <= end; }
  // Empty if they do not meet.
  Range within(Range other) const {
    const size_t first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }
  bool operator==(const Range&) const = default;
};

// Ranges in ascending order, of which no two touch.
class RangeSet {
 public:
  const std::vector<Range>& ranges() const { return ranges_; }

  size_t bytes() const {
    size_t total = 0;
    for (const Range each : ranges_) total += each.size();
    return total;
  }

  bool contains(Range range) const {
    const auto found = std::ranges::lower_bound(ranges_, range.end, {}, &Range::end);
    return found != ranges_.end() && found->contains(range);
  }

  // The parts of `range` that are not in the set.
  std::vector<Range> gaps_in(Range range) const {
    RangeSet gaps;
    gaps.add(range);
    for (const Range each : ranges_) gaps.remove(each);
    return gaps.ranges_;
  }

  void add(Range range) {
    auto first = std::ranges::lower_bound(ranges_, range.begin, {}, &Range::end), last = first;
    for (; last != ranges_.end() && last->begin <= range.end; ++last) {
      range = {std::min(range.begin, last->begin), std::max(range.end, last->end)};
    }
    ranges_.insert(ranges_.erase(first, last), range);
  }

  void remove(Range range) {
    auto first = std::ranges::upper_bound(ranges_, range.begin, {}, &Range::end), last = first;
    while (last != ranges_.end() && last->begin < range.end) ++last;
    if (first == last) return;
    const Range before = {first->begin, range.begin}, after = {range.end, last[-1].end};
    auto place = ranges_.erase(first, last);
    if (after.begin < after.end) place = ranges_.insert(place, after);
    if (before.begin < before.end) ranges_.insert(place, before);
  }

 private:
  std::vector<Range> ranges_;
};

}  // namespace commlib
