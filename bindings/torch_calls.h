// The blocking collectives of torch.distributed on plain CPU tensors, in PyTorch's own terms.
#pragma once

#include "communicator.h"

namespace commlib::python {

void bind_torch_calls(nb::module_& module);

}  // namespace commlib::python
