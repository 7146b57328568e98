#pragma once

#include <openssl/types.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <span>
#include <string>

#include "base/fd.h"
#include "commlib/tls.h"
#include "tls/keys.h"
#include "tls/record_buffer.h"

namespace commlib {

// Whether it is on loopback, or is a Unix socket's. Traffic to it does not leave the host.
bool is_local(const sockaddr_storage& address);
bool has_local_peer(int socket);

// One end of a TLS 1.3 connection with a pre-shared key. commlib/tls.h describes the calls.
class TlsSession {
 public:
  using Result = commlib_tls_result;

  static constexpr size_t kMaxLabel = 64;

  TlsSession(int socket, bool is_server, const Digest& key, std::string label, bool allow_clear);
  TlsSession(const TlsSession&) = delete;
  ~TlsSession();

  Result handshake();
  // Ends TLS if both ends allow that, and otherwise starts to read ahead. They must call it at the
  // same place in the stream, after the handshake, with all before it flushed and received.
  void start_traffic();
  bool is_encrypted() const { return ssl_; }

  // These need a finished handshake.
  Result send(std::span<const iovec> pieces, size_t& taken);
  Result flush();
  Result pad();
  Result receive(void* to, size_t size, size_t& received);

  short events() const;
  bool has_unsent() const { return !outgoing_.empty(); }
  uint64_t bytes_sent() const { return bytes_sent_; }  // to the kernel
  // Whether receive() may have a result although the socket is not readable.
  bool has_read_ahead() const { return has_plaintext_ || !incoming_.empty(); }

 private:
  struct Callbacks;

  // A forked child would encrypt with the same key and nonces as its parent.
  bool is_inherited() const { return generation_ != fork_generation(); }
  Result handshake_failure() const;
  Result fail(Result result);
  bool encrypt(std::span<const iovec> pieces, size_t& taken);
  bool update_key();
  Result read_socket(void* to, size_t size, size_t& received);
  Result read_ahead();
  bool is_plausible_handshake(std::span<const char> bytes);

  const int socket_;
  const Digest key_;
  const std::string label_;
  const bool allows_clear_;
  const uint32_t generation_ = fork_generation();
  SSL* ssl_ = nullptr;
  RecordBuffer incoming_, outgoing_;
  Result failure_ = COMMLIB_TLS_OK;
  bool is_established_ = false;
  bool has_matched_label_ = false;
  bool has_clear_record_ = false;  // among those received since the handshake
  // Until start_traffic(), OpenSSL reads the socket itself, and not past a record.
  bool reads_ahead_ = false;
  Result last_read_ = COMMLIB_TLS_OK;  // of those reads
  int read_errno_ = 0, write_errno_ = 0;
  bool has_plaintext_ = false;  // in OpenSSL
  uint32_t records_with_key_ = 0;
  uint64_t bytes_sent_ = 0;
  size_t handshake_bytes_ = 0;
  std::array<uint8_t, 9> first_bytes_ = {};
};

}  // namespace commlib
