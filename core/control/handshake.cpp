#include "control/handshake.h"

#include <cerrno>

#include "base/text.h"
#include "control/socket.h"

namespace commlib {

Handshake::Handshake(Fd socket, const JobInfo& job, const Dial& dial)
    : socket_(std::move(socket)), job_(&job), is_initiator_(true), dial_(dial) {}

Handshake::Handshake(Fd socket, const JobInfo& job)
    : socket_(std::move(socket)), job_(&job), is_initiator_(false) {}

pollfd Handshake::poll_fd() const {
  if (connection_) return {connection_->socket().get(), connection_->tls().events(), 0};
  return {socket_.get(), static_cast<short>(is_initiator_ ? POLLOUT : POLLIN), 0};
}

Handshake::State Handshake::state_of(TlsSession::Result result) {
  if (result == COMMLIB_TLS_PENDING) return State::kWaiting;
  if (result == COMMLIB_TLS_ENDED) error_ = errno;
  // The members have compared their keys at start-up.
  const bool is_corrupted = result == COMMLIB_TLS_WRONG_KEY || result == COMMLIB_TLS_CORRUPTED;
  return is_corrupted ? State::kCorrupted : State::kFailed;
}

// A new connection always has room for this little.
bool Handshake::send(const void* bytes, size_t size) {
  const iovec whole = {const_cast<void*>(bytes), size};
  return connection_->write({&whole, 1}) == ssize_t(size);
}

Handshake::State Handshake::advance() {
  if (!connection_) {
    // A responder does not know the purpose yet, and leaves the choice to the initiator.
    const bool may_be_data = !is_initiator_ || dial_.purpose == Purpose::kData;
    const bool allow_clear = (may_be_data && !job_->encrypts_data) || has_local_peer(socket_.get());
    connection_ =
        std::make_shared<Connection>(std::move(socket_), !is_initiator_, job_->key,
                                     cat("commlib core ", std::hex, job_->id), allow_clear);
  }
  if (step_ == Step::kTls) {
    if (const TlsSession::Result result = connection_->tls().handshake()) return state_of(result);
    step_ = Step::kDial;
  }
  return is_initiator_ ? advance_initiator() : advance_responder();
}

Handshake::State Handshake::advance_initiator() {
  if (step_ == Step::kDial) {
    if (!send(&dial_, sizeof dial_)) return State::kFailed;
    step_ = Step::kDecision;
  }
  uint8_t accepted = 0;
  size_t size = 0;
  if (const auto result = connection_->tls().receive(&accepted, 1, size)) return state_of(result);
  if (!accepted) return State::kRefused;
  connection_->open();
  return State::kAuthenticated;
}

Handshake::State Handshake::advance_responder() {
  size_t size = 0;
  if (const auto result = connection_->tls().receive(&dial_, sizeof dial_, size)) {
    return state_of(result);
  }
  return size == sizeof dial_ && dial_.to == job_->me ? State::kAuthenticated : State::kFailed;
}

bool Handshake::send_decision(bool accepted) {
  const uint8_t decision = accepted;
  if (!send(&decision, 1)) return false;
  connection_->open();
  return true;
}

}  // namespace commlib
