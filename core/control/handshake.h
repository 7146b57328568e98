#pragma once

#include <poll.h>

#include <cstdint>

#include "base/fd.h"
#include "control/connection.h"
#include "control/job_info.h"

namespace commlib {

enum class Purpose : uint32_t {
  kControl,  // the connection carries membership events
  kData,     // the connection carries one communicator's messages
  kMemory,   // it delivers descriptors of shared memory, from its initiator
};

// The two ends of a connection, and its purpose.
struct Dial {
  uint64_t channel;
  Purpose purpose;
  int32_t from;
  int32_t to;
  uint32_t unused = 0;
};

// Opens every connection between members. After the TLS handshake the initiator sends its Dial, and
// the responder says whether it accepts the connection. Both are TLS records, even if the
// connection then goes on in clear.
class Handshake {
 public:
  enum class State {
    kWaiting,
    kFailed,     // the connection ended, or the peer is not of this job
    kCorrupted,  // the peer knows this job, but what came failed authentication
    kAuthenticated,
    kRefused,
  };

  // The initiator's side.
  Handshake(Fd socket, const JobInfo& job, const Dial& dial);
  // The responder's side.
  Handshake(Fd socket, const JobInfo& job);

  // After an event on poll_fd(). A responder that gets kAuthenticated must then call
  // send_decision().
  State advance();
  bool send_decision(bool accepted);

  pollfd poll_fd() const;
  bool is_initiator() const { return is_initiator_; }
  bool has_proved_key() const { return step_ != Step::kTls; }
  // The errno of kFailed.
  int error() const { return error_; }
  const Dial& dial() const { return dial_; }
  ConnectionPtr& connection() { return connection_; }

 private:
  enum class Step { kTls, kDial, kDecision };

  State advance_initiator();
  State advance_responder();
  State state_of(TlsSession::Result result);
  bool send(const void* bytes, size_t size);

  Fd socket_;  // until its first event, so that a silent stranger costs no TLS state
  ConnectionPtr connection_;
  const JobInfo* job_;
  bool is_initiator_;
  Step step_ = Step::kTls;
  Dial dial_ = {};
  int error_ = 0;
};

}  // namespace commlib
