#include "base/dtype.h"

#include <deque>
#include <map>
#include <mutex>
#include <string>

#include "base/error.h"
#include "base/hash.h"
#include "base/text.h"

namespace commlib {
namespace {

struct OpaqueDtypes {
  std::mutex mutex;
  // A deque never moves its items, so the others can point into `names`.
  std::deque<std::string> names;
  std::deque<DtypeInfo> by_number;
  std::map<std::pair<size_t, std::string_view>, int> numbers;
};

// Never destroyed: the core's threads may outlive static destructors.
OpaqueDtypes& opaque_dtypes() {
  static auto* all = new OpaqueDtypes;
  return *all;
}

}  // namespace

int opaque_dtype(std::string_view name, size_t size) {
  OpaqueDtypes& all = opaque_dtypes();
  const std::lock_guard lock(all.mutex);
  if (const auto known = all.numbers.find({size, name}); known != all.numbers.end()) {
    return known->second;
  }
  if (name.empty() || name.size() > COMMLIB_MAX_DTYPE_NAME || !size || size > INT32_MAX) {
    throw Error{COMMLIB_BAD_VALUE, cat("a dtype needs a description of 1 to ",
                                       COMMLIB_MAX_DTYPE_NAME, " bytes and elements of 1 to ",
                                       INT32_MAX, ", but has ", name.size(), " and ", size)};
  }
  uint64_t hash = mix(0, size);
  for (const char letter : name) hash = mix(hash, letter);
  const int number = kDtypeCount + static_cast<int>(all.by_number.size());
  const std::string& kept = all.names.emplace_back(name);
  all.by_number.push_back({kept.c_str(), size, hash});
  return all.numbers[{size, kept}] = number;
}

const DtypeInfo* find_opaque_dtype(int dtype) {
  OpaqueDtypes& all = opaque_dtypes();
  const std::lock_guard lock(all.mutex);
  const size_t index = static_cast<size_t>(dtype) - kDtypeCount;
  return index < all.by_number.size() ? &all.by_number[index] : nullptr;
}

}  // namespace commlib
