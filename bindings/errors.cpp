#include "errors.h"

#include <string_view>

namespace commlib::python {

nb::object decode(std::string_view text) {
  // A peer's text may have been cut in the middle of a character.
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

void raise_last_error() {
  if (PyErr_Occurred()) throw nb::python_error();
  const commlib_error& error = *commlib_last_error();
  const commlib_status status = error.status;
  const bool excluded = error.excluded, exited = error.exited;
  const nb::object message = decode(error.message), reason = decode(error.reason);
  nb::list ranks;
  for (int i = 0; i < error.rank_count; ++i) ranks.append(error.ranks[i]);

  const nb::module_ errors = nb::module_::import_("commlib.errors");
  const nb::object exception = [&]() -> nb::object {
    switch (status) {
      case COMMLIB_BAD_VALUE:
        return nb::handle(PyExc_ValueError)(message);
      case COMMLIB_BAD_TYPE:
        return nb::handle(PyExc_TypeError)(message);
      case COMMLIB_NO_MEMORY:
        return nb::handle(PyExc_MemoryError)(message);
      case COMMLIB_MISMATCH:
        return errors.attr("MismatchError")(message);
      case COMMLIB_PEER_LOST:
        return errors.attr(excluded ? "ExcludedError" : "PeerLostError")(message, ranks);
      case COMMLIB_TIMEOUT:
        return errors.attr("CommTimeoutError")(message, ranks);
      case COMMLIB_PENDING:
        return errors.attr("StillPendingError")(message, ranks);
      case COMMLIB_CANCELLED:
        return errors.attr("CancelledError")(message);
      default:
        return errors.attr("CommError")(message);
    }
  }();
  if (nb::len(reason)) exception.attr("reason") = reason;
  if (exited) exception.attr("exited") = true;
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

}  // namespace commlib::python
