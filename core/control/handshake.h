#pragma once

#include <poll.h>

#include <cstdint>

#include "base/fd.h"
#include "base/random.h"
#include "control/hmac.h"

namespace commlib {

enum class Purpose : uint32_t {
  kControl,  // the connection carries news of the members
  kData,     // the connection carries one communicator's messages
  kMemory,   // it only delivers a descriptor of shared memory
};

// Who calls whom, and why.
struct Dial {
  uint64_t channel;
  Purpose purpose;
  int32_t from;
  int32_t to;
  uint32_t unused = 0;

  bool operator==(const Dial&) const = default;
};

// Opens every connection between members. Four messages of one fixed size alternate, the caller's
// first. Each is signed together with the one before it, so the second and third prove that their
// senders hold the job's key now. The third may carry a descriptor, and the fourth the verdict.
class Handshake {
 public:
  enum class State { kWaiting, kFailed, kAuthenticated, kRefused };

  // Calls.
  Handshake(Fd socket, const Digest& key, const Dial& dial, Fd attachment);
  // Answers.
  Handshake(Fd socket, const Digest& key, int me);

  // After an event on poll_fd(). An answerer gets kAuthenticated before the verdict, and must then
  // give it.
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
