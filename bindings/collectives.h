#pragma once

#include "communicator.h"

namespace commlib::python {

// Defines the collectives that move tensors, and `barrier`.
void bind_collectives(nb::handle type);

}  // namespace commlib::python
