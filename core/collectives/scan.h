#pragma once

#include "collectives/context.h"
#include "collectives/messages.h"

namespace commlib {

// Fills a part of a tensor with the value that `op` leaves any other unchanged with.
void fill_identity(const View& out, int op, Part part);

// A large scan. Pieces pass along the ranks in order, so each rank sends each byte once, and the
// result is that of folding from left to right.
Task scan_along_chain(Context& context, Transport& transport, Call& call);

}  // namespace commlib
