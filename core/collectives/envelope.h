// What a send puts first: a header, the tensor's shape, and then the content or else its Location.
#pragma once

#include <cstring>

#include "base/cma.h"
#include "base/view.h"
#include "collectives/thresholds.h"
#include "memory/peer_access.h"
#include "transport/transport.h"

namespace commlib::envelope {

struct Location {
  commlib_device_identity device;
  CmaRegion region;
  Offer input;
};

// Packed, so that a message of 8 bytes fills just one cache line of a ring. Where the tensor has
// several dimensions, their extents follow. So do the size and the name of an opaque dtype.
struct Header {
  static constexpr uint64_t kOpaque = 0xff;

  uint64_t bytes;
  uint64_t serial : 48;
  uint64_t dtype : 8;
  uint64_t ndim : 7;
  uint64_t follows : 1;  // the content is sent eagerly

  bool holds_content() const { return bytes <= thresholds::kBufferedSend; }
  // Of what ends the envelope.
  size_t tail_size() const { return holds_content() ? bytes : sizeof(Location); }
};

inline constexpr size_t kLargest = sizeof(Header) + (COMMLIB_MAX_DIMS + 1) * sizeof(int64_t) +
                                   COMMLIB_MAX_DTYPE_NAME + thresholds::kBufferedSend;

inline Header header_of(const Transfer::Buffer& envelope) {
  Header header;
  std::memcpy(&header, envelope.data(), sizeof header);
  return header;
}

inline const std::byte* tail_of(const Transfer::Buffer& envelope) {
  return envelope.end() - header_of(envelope).tail_size();
}

// Writes all but the tail, and returns where that goes.
std::byte* write(Transfer::Buffer& envelope, const View& in, uint64_t serial, bool follows);
// Checks an envelope that has come, and gives the sender's dtype and shape.
void read(const Transfer::Buffer& envelope, Shape& shape);

}  // namespace commlib::envelope
