// The class Completions, which tells an event loop which requests have ended.
#pragma once

#include "errors.h"

namespace commlib::python {

void bind_completions(nb::module_& module);

}  // namespace commlib::python
