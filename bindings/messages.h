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
  // It would take a message that nobody can ever read.
  void drop_result() override { commlib_cancel(request, nullptr); }
  bool has_only_copy() const override { return true; }

  Result result;
};

// Defines the sends, the receives and `probe` in `type`, and their helpers in `module`.
void bind_messages(nb::module_& module, nb::handle type);

}  // namespace commlib::python
