#pragma once

#include <memory>

#include "connection.h"
#include "protocol.h"

namespace commlib::net {

// Opens the sending end of a connection, a step at each call. Null until it is open.
std::unique_ptr<Connection> dial(const Handle& handle);

}  // namespace commlib::net
