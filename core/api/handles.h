// The definitions of the C API's opaque types, and how errors cross it.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <memory>

#include "engine/communicator.h"

struct commlib_comm {
  std::shared_ptr<commlib::Communicator> communicator;
};

struct commlib_request final : commlib::PostedOperation {
  using PostedOperation::PostedOperation;

  // Null once the request is freed, so that the engine never destroys its own communicator.
  std::shared_ptr<commlib::Communicator> communicator;
};

namespace commlib {

commlib_status set_last_error(Error error);

// Runs `body`, and turns what it throws into a status.
template <class Body>
commlib_status guarded(Body body) {
  try {
    body();
    return COMMLIB_OK;
  } catch (const Error& error) {
    return set_last_error(error);
  } catch (const std::exception&) {
    // Not `...`: an interpreter may end this thread from inside a callback, by unwinding it.
    return set_last_error(current_error());
  }
}

Communicator& usable(const std::shared_ptr<Communicator>& communicator);

inline Communicator& usable(const commlib_comm* comm) {
  if (!comm) throw Error{COMMLIB_BAD_VALUE, "the communicator is NULL"};
  return usable(comm->communicator);
}

// See commlib_wait_on. It throws the outcome.
void await(commlib_request& request, Seconds limit, void* stream);

// Padding at the end would be read as a later version's field.
static_assert(offsetof(commlib_config, idle_receives) + sizeof(int64_t) == sizeof(commlib_config));
static_assert(offsetof(commlib_options, splits) + sizeof(void*) == sizeof(commlib_options));

// Reads a struct that the caller may have compiled against another version of the header.
template <class T>
T read_sized(const T* given) {
  T value = {};
  if (!given) return value;
  bool too_new = false;
  if (given->struct_size == sizeof value) {
    value = *given;
  } else if (given->struct_size < sizeof(size_t)) {
    throw Error{COMMLIB_BAD_VALUE, "struct_size must be the size of its struct"};
  } else {
    const auto* bytes = reinterpret_cast<const char*>(given);
    const size_t known = std::min(given->struct_size, sizeof value);
    std::memcpy(&value, bytes, known);
    too_new = std::any_of(bytes + known, bytes + given->struct_size, std::identity());
  }
  if (too_new || value.reserved) {
    throw Error{COMMLIB_BAD_VALUE,
                "a field is set that libcommlib " COMMLIB_VERSION " does not know"};
  }
  return value;
}

}  // namespace commlib
