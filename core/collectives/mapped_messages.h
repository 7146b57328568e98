#pragma once

#include "collectives/call.h"
#include "collectives/plan.h"
#include "kernels/kernels.h"
#include "memory/peer_access.h"
#include "transport/transport.h"

namespace commlib {

// Large messages between two ranks of a host, of whose tensors at least one is shared. The sender
// offers its tensor in the envelope, and the receiver answers with a Division of the work.
class MappedMessages {
 public:
  // What lies before `pushed` and after `pulled` is on no shared page, and takes the transport.
  struct Division {
    Offer output;
    Part pushed, pulled;  // by the sender, and then by the receiver

    explicit operator bool() const { return pushed.size || pulled.size; }
  };

  // What a receive holds from its answer to its end.
  struct Receipt {
    explicit Receipt(const MappedMessages& messages) : output(messages.access_) {}

    PeerAccess::Grant output;
    PeerAccess::Mapped input;
  };

  MappedMessages(PeerAccess& access, Transport& transport, const KernelSet& kernels)
      : access_(access), transport_(transport), kernels_(kernels) {}

  PeerAccess& access() const { return access_; }
  bool serves(const Call& call, size_t bytes) const;

  // For the receiver. Empty if the message has to go another way.
  Division divide(const Call& call, const Offer& input, Receipt& receipt);
  Task send(Call& call, uint64_t serial, Division division);
  Task receive(Call& call, uint64_t serial, Division division, Receipt& receipt);

 private:
  PeerAccess& access_;
  Transport& transport_;
  const KernelSet& kernels_;
};

}  // namespace commlib
