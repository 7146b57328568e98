// The caller's allgather, which is the only way to communicate during start-up.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "base/error.h"

namespace commlib {

inline void allgather_bytes(const commlib_config& config, const void* mine, void* all,
                            size_t size) {
  if (config.size > 1 && config.allgather(config.context, mine, all, size) != 0) {
    throw Error{COMMLIB_FAILED, "the allgather callback failed"};
  }
}

template <class T>
std::vector<T> allgather(const commlib_config& config, const T& mine) {
  std::vector<T> all(config.size, mine);
  allgather_bytes(config, &mine, all.data(), sizeof mine);
  return all;
}

// Of any lengths.
inline std::vector<std::string> allgather_texts(const commlib_config& config, std::string mine) {
  const std::vector<size_t> sizes = allgather(config, mine.size());
  std::vector<std::string> texts(config.size, mine);
  const size_t room = std::ranges::max(sizes);
  if (!room || config.size == 1) return texts;
  mine.resize(room);
  std::string all(room * config.size, '\0');
  allgather_bytes(config, mine.data(), all.data(), room);
  for (int r = 0; r < config.size; ++r) texts[r] = all.substr(r * room, sizes[r]);
  return texts;
}

}  // namespace commlib
