#pragma once

#include <nanobind/nanobind.h>

namespace commlib::python {

// Has the core write its flight record where COMMLIB_RECORD says, if a launcher holds one there.
// It never fails: without that memory, the core keeps the record in its own.
void use_launchers_record();

void bind_record(nanobind::module_& module);

}  // namespace commlib::python
