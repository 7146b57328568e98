#include "control/handshake.h"

#include <openssl/crypto.h>

#include <string>

#include "base/bytes.h"
#include "control/socket.h"

namespace commlib {

Handshake::Handshake(Fd socket, const Digest& key, const Dial& dial, Fd attachment)
    : socket_(std::move(socket)),
      attachment_(std::move(attachment)),
      key_(&key),
      is_initiator_(true) {
  last_.dial = dial;
}

Handshake::Handshake(Fd socket, const Digest& key, int me)
    : socket_(std::move(socket)), key_(&key), is_initiator_(false) {
  last_.dial.to = me;
}

pollfd Handshake::poll_fd() const {
  return {socket_.get(), static_cast<short>(is_initiator_ && step_ == 0 ? POLLOUT : POLLIN), 0};
}

Digest Handshake::sign(Message message) const {
  message.signature = last_.signature;
  return hmac(bytes_of(*key_), bytes_of(message));
}

bool Handshake::send(bool accepted) {
  Message message = {step_, accepted, last_.dial, random_nonce(), {}};
  message.signature = sign(message);
  last_ = message;
  const iovec whole = {&message, sizeof message};
  // A new connection always has room for this little.
  return send_some(socket_, {&whole, 1}, step_++ == 2 ? &attachment_ : nullptr) == sizeof message;
}

Handshake::State Handshake::advance() {
  if (is_initiator_ && step_ == 0) return send(false) ? State::kWaiting : State::kFailed;
  const ssize_t got =
      receive_some(socket_, reinterpret_cast<char*>(&incoming_) + received_,
                   sizeof incoming_ - received_, step_ == 2 ? &attachment_ : nullptr);
  if (got == kStreamEnded) return State::kFailed;
  if ((received_ += got) < sizeof incoming_) return State::kWaiting;
  received_ = 0;
  if (CRYPTO_memcmp(incoming_.signature.data(), sign(incoming_).data(), sizeof(Digest)) ||
      incoming_.step != step_ || incoming_.dial.to != last_.dial.to ||
      (step_ && incoming_.dial != last_.dial)) {
    return State::kFailed;
  }
  last_ = incoming_;
  if (++step_ < 3) return send(false) ? State::kWaiting : State::kFailed;
  return !is_initiator_ || last_.accepted ? State::kAuthenticated : State::kRefused;
}

bool Handshake::send_decision(bool accepted) { return send(accepted); }

}  // namespace commlib
