#pragma once

#include <string>
#include <vector>

#include "commlib/commlib.h"

namespace commlib {

// Both an operation's outcome and the one type that the core throws.
struct Error {
  commlib_status status = COMMLIB_OK;
  std::string message = {};
  std::vector<int> ranks = {};
  // See commlib_error for these two.
  bool excluded = false, exited = false;
  uint32_t reason_size = 0;  // the message starts with commlib_error.reason

  explicit operator bool() const { return status != COMMLIB_OK; }
};

// Throws what errno says about a failed attempt to `action`.
[[noreturn]] void throw_errno(const std::string& action);

// The exception in flight, whatever its type.
Error current_error();

}  // namespace commlib
