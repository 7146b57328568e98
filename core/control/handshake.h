#pragma once

#include <poll.h>

#include <cstdint>

#include "base/fd.h"
#include "base/random.h"
#include "tls/keys.h"

namespace commlib {

enum class Purpose : uint32_t {
  kControl,  // the connection carries membership events
  kData,     // the connection carries one communicator's messages
  kMemory,   // it only delivers a descriptor of shared memory
};

// The two ends of a connection, and its purpose.
struct Dial {
  uint64_t channel;
  Purpose purpose;
  int32_t from;
  int32_t to;
  uint32_t unused = 0;

  bool operator==(const Dial&) const = default;
};

// Opens every connection between members. Four messages of one fixed size alternate, the
// initiator's first. Each is signed together with the one before it, so the second and third prove
// that their senders hold the job's key now. The third may carry a descriptor, and the fourth says
// whether the connection is accepted.
class Handshake {
 public:
  enum class State { kWaiting, kFailed, kAuthenticated, kRefused };

  // The initiator's side.
  Handshake(Fd socket, const Digest& key, const Dial& dial, Fd attachment);
  // The responder's side.
  Handshake(Fd socket, const Digest& key, int me);

  // After an event on poll_fd(). A responder that gets kAuthenticated must then call
  // send_decision().
  State advance();
  bool send_decision(bool accepted);

  pollfd poll_fd() const;
  bool is_initiator() const { return is_initiator_; }
  const Dial& dial() const { return last_.dial; }
  Fd& socket() { return socket_; }
  Fd& attachment() { return attachment_; }

 private:
  struct Message {
    uint32_t step;
    uint32_t accepted;
    Dial dial;
    Nonce nonce;
    Digest signature;
  };

  Digest sign(Message message) const;
  bool send(bool accepted);

  Fd socket_;
  Fd attachment_;
  const Digest* key_;
  bool is_initiator_;
  uint32_t step_ = 0;
  Message last_ = {};
  Message incoming_ = {};
  size_t received_ = 0;
};

}  // namespace commlib
