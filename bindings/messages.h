#pragma once

#include "communicator.h"

namespace commlib::python {

// The value of a receive that had no `out`: a NumPy array, or the object that it asked for.
nb::object take_message(Result& result, const Pending& receive);

// A non-blocking receive of that kind.
struct PendingMessage final : Pending {
  PendingMessage() {}

  nb::object finish() override {
    if (!value.is_valid()) value = take_message(result, *this);
    return value;
  }

  Result result;
};

// Defines the sends, the receives and `probe`. `any` is commlib.ANY.
void bind_messages(nb::handle type, nb::handle any);

}  // namespace commlib::python
