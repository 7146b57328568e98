#pragma once

#include "collectives/context.h"

namespace commlib {

// Partial sums go from host to host in the tensor's own dtype, and those of a float16 mean can
// overflow although the mean fits. Returns whether this rank's input has a value large enough for
// that. If no rank's has, they cannot.
bool may_overflow_between_hosts(const Call& call, Context& context);

}  // namespace commlib
