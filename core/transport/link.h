#pragma once

#include <poll.h>
#include <sys/uio.h>

#include <cstddef>
#include <span>
#include <vector>

#include "transport/transport.h"

namespace commlib {

// An ordered stream of bytes to and from one peer. No call waits.
class Link {
 public:
  virtual ~Link() = default;

  // These return the number of bytes moved, which may be zero. A write must start with the bytes
  // that the last one left.
  virtual size_t write(std::span<const iovec> pieces) = 0;
  virtual size_t read(std::byte* to, size_t size) = 0;

  // A link that uses the Notifier instead has nothing to add.
  virtual void add_poll_fds(std::vector<pollfd>& /*sockets*/, bool /*reading*/,
                            bool /*writing*/) const {}
  // See Transport.
  virtual Reach reach() const { return Reach::kUnknown; }
  virtual bool wind_down() { return true; }
};

}  // namespace commlib
