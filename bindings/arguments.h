// The arguments of a call that are not tensors. Each function raises what is wrong with its own.
#pragma once

#include <climits>
#include <vector>

#include "errors.h"

namespace commlib::python {

int64_t to_integer(nb::handle value, const char* name, int64_t limit = INT_MAX);
inline int to_int(nb::handle value, const char* name) {
  return static_cast<int>(to_integer(value, name));
}
// Seconds from a `timeout` argument, and negative for None.
double to_limit(nb::handle timeout);

nb::handle op_name(int op);
int to_op(nb::handle value);

// Fills `rows` from a number for each of `ranks`, and returns its data. Null for None.
const int64_t* to_splits(nb::handle given, int ranks, const char* name, std::vector<int64_t>& rows);

// Defines commlib.ANY, and returns it.
nb::handle bind_wildcard(nb::module_& module);
// The source or the tag of a receive, which may be commlib.ANY.
int to_pattern(nb::handle value, const char* name);

}  // namespace commlib::python
