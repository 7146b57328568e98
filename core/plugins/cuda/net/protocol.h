// How a stream is opened:
//
// 1. The receiver listens, and NCCL takes its Handle to the sender, in clear.
// 2. The sender connects, and sends a Preamble in clear.
// 3. Both run the TLS handshake. Its key comes from the job's key and the preamble, so it proves
//    the preamble too, and opens no other listener's stream.
// 4. The receiver sends its Confirmation within kTimeToProve. Or else it drops the stream, and the
//    sender retries.
#pragma once

#include <array>
#include <chrono>

#include "job.h"

namespace commlib::net {

constexpr std::chrono::seconds kTimeToProve{10};

using ListenerId = std::array<uint8_t, 16>;

// Nothing in it is secret.
struct Handle {
  static constexpr std::array<char, 8> kMagic = {'c', 'o', 'm', 'm', 'l', 'i', 'b', '1'};

  struct [[gnu::packed]] Offer {
    uint64_t job;
    Address::Packed address;
  };

  std::array<char, 8> magic;
  ListenerId listener;
  std::array<Offer, 4> offers;  // the newest job first; unused ones are zeros
};
static_assert(sizeof(Handle) <= kHandleSize);

struct Preamble {
  ListenerId listener;
  uint64_t job;
  uint32_t sender;  // its member id
  uint32_t stream;
};

// The receiver's member id.
using Confirmation = uint32_t;

inline Key stream_key(const Job& job, Preamble preamble) {
  const iovec piece = {&preamble, sizeof preamble};
  Key key;
  if (commlib_hmac(job.key.data(), job.key.size(), &piece, 1, key.data()) != COMMLIB_OK) {
    throw Failure{kSystemError, commlib_last_error()->message};
  }
  return key;
}

}  // namespace commlib::net
