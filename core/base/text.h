#pragma once

#include <locale>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace commlib {

template <class... Parts>
[[gnu::cold]] std::string cat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

// "0-2, 5", from ascending numbers.
std::string format_ranges(const std::vector<int>& numbers);
// "rank 3" or "ranks 0-2, 5".
std::string format_ranks(const std::vector<int>& ranks);
// At most `limit` bytes of valid UTF-8, with '?' for each byte of anything else and of a control
// character.
std::string printable(std::string_view text, size_t limit);

}  // namespace commlib
