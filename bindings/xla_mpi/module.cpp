// commlib._xla_mpi, which src/commlib/_xla_mpi.pyi describes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "job.h"
#include "mpi_abi.h"

namespace nb = nanobind;

namespace commlib::xla_mpi {
namespace {

int raise_again(void* kept) {
  const std::unique_ptr<nb::python_error> error(static_cast<nb::python_error*>(kept));
  error->restore();
  return -1;
}

// XLA runs a small program on the caller's thread, where a signal handler may raise during a wait.
// XLA knows nothing of that exception, so it is set aside until Python code runs again.
void keep_interrupt() {
  if (!PyGILState_GetThisThreadState()) return;
  const nb::gil_scoped_acquire gil;
  if (PyErr_Occurred()) Py_AddPendingCall(raise_again, new nb::python_error);
}

nb::object describe_failure() {
  const auto failure = Job::get().failure();
  if (!failure) return nb::none();
  const commlib_status status = failure->status;
  return nb::make_tuple(status == COMMLIB_MISMATCH    ? "mismatch"
                        : status == COMMLIB_PEER_LOST ? "peer_lost"
                                                      : "other",
                        failure->ranks);
}

}  // namespace
}  // namespace commlib::xla_mpi

NB_MODULE(_xla_mpi, module) {
  using namespace commlib::xla_mpi;
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

  module.attr("UNSUPPORTED_FUNCTION") = unsupported_function();
  module.def("symbols", symbols);
  module.def("attach", [](nb::handle comm, double timeout) {
    const auto address = nb::cast<uintptr_t>(comm.attr("_handle"));
    comm.inc_ref();
    Job::get().attach(reinterpret_cast<commlib_comm*>(address), timeout, keep_interrupt);
  });
  module.def("declare", [](std::vector<int32_t> ranks, int first_device) {
    Job::get().declare(std::move(ranks), first_device);
  });
  module.def(
      "fail", [](const std::string& reason) { Job::get().fail({COMMLIB_FAILED, reason}); },
      WithoutGil());
  module.def("failure", describe_failure);
  module.def("close", [] { Job::get().close(); }, WithoutGil());
}
