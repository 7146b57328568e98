#include "tls/session.h"

#include <netinet/in.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstring>

#include "base/error.h"
#include "base/text.h"
#include "tls/openssl.h"

namespace commlib {
namespace {

constexpr size_t kRecordSize = SSL3_RT_MAX_PLAIN_LENGTH;
constexpr size_t kRecordRoom = SSL3_RT_HEADER_LENGTH + SSL3_RT_MAX_TLS13_ENCRYPTED_LENGTH;
// RFC 8446 allows 2^24.5 records for each AES-GCM key, and OpenSSL does not count them.
constexpr uint32_t kMaxRecordsWithKey = 1 << 23;
// Ours take some hundred bytes. This limits what a stranger can make OpenSSL allocate.
constexpr size_t kMaxHandshake = 4096;

constexpr char kSuiteName[] = "TLS_AES_128_GCM_SHA256";
constexpr uint8_t kSuiteId[] = {0x13, 0x01};
// ALPN's names, each after its length. The handshake authenticates the choice between them.
constexpr std::string_view kClearOrEncrypted = "\15commlib-clear\7commlib";
constexpr std::string_view kClearName = kClearOrEncrypted.substr(1, 13);
constexpr std::string_view kEncryptedOnly = kClearOrEncrypted.substr(14);

const uint8_t* unsigned_bytes(std::string_view text) {
  return reinterpret_cast<const uint8_t*>(text.data());
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

bool is_local(const sockaddr_storage& address) {
  if (address.ss_family == AF_INET) {
    sockaddr_in v4;
    std::memcpy(&v4, &address, sizeof v4);
    return ntohl(v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
  }
  if (address.ss_family != AF_INET6) return address.ss_family == AF_UNIX;
  sockaddr_in6 v6;
  std::memcpy(&v6, &address, sizeof v6);
  return IN6_IS_ADDR_LOOPBACK(&v6.sin6_addr) ||
         (IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr) && v6.sin6_addr.s6_addr[12] == IN_LOOPBACKNET);
}

bool has_local_peer(int socket) {
  sockaddr_storage peer = {};
  socklen_t size = sizeof peer;
  return getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &size) == 0 && is_local(peer);
}

struct TlsSession::Callbacks {
  static TlsSession& of(const SSL* ssl) { return *static_cast<TlsSession*>(SSL_get_app_data(ssl)); }
  static TlsSession& of(BIO* bio) { return *static_cast<TlsSession*>(BIO_get_data(bio)); }

  static SSL_SESSION* make_psk(SSL* ssl) {
    const Digest& key = of(ssl).key_;
    Owned<SSL_SESSION, SSL_SESSION_free> psk(SSL_SESSION_new());
    const bool is_made = psk && SSL_SESSION_set1_master_key(psk.get(), key.data(), key.size()) &&
                         SSL_SESSION_set_cipher(psk.get(), SSL_CIPHER_find(ssl, kSuiteId)) &&
                         SSL_SESSION_set_protocol_version(psk.get(), TLS1_3_VERSION);
    return is_made ? psk.release() : nullptr;
  }

  static int offer_psk(SSL* ssl, const EVP_MD*, const uint8_t** label, size_t* size,
                       SSL_SESSION** psk) {
    *label = unsigned_bytes(of(ssl).label_);
    *size = of(ssl).label_.size();
    return (*psk = make_psk(ssl)) != nullptr;
  }

  static int find_psk(SSL* ssl, const uint8_t* label, size_t size, SSL_SESSION** psk) {
    TlsSession& self = of(ssl);
    self.has_matched_label_ =
        self.label_ == std::string_view(reinterpret_cast<const char*>(label), size);
    return (*psk = self.has_matched_label_ ? make_psk(ssl) : nullptr) != nullptr;
  }

  static int choose_protocol(SSL* ssl, const uint8_t** chosen, uint8_t* size, const uint8_t* offers,
                             unsigned offers_size, void*) {
    const std::string_view mine = of(ssl).allows_clear_ ? kClearOrEncrypted : kEncryptedOnly;
    const int outcome =
        SSL_select_next_proto(const_cast<uint8_t**>(chosen), size, unsigned_bytes(mine),
                              mine.size(), offers, offers_size);
    return outcome == OPENSSL_NPN_NEGOTIATED ? SSL_TLSEXT_ERR_OK : SSL_TLSEXT_ERR_ALERT_FATAL;
  }

  // After the handshake, its only messages are key updates. Two of them fill the longest record.
  static size_t padding(SSL* ssl, int type, size_t, void*) {
    return type == SSL3_RT_HANDSHAKE && of(ssl).is_established_ ? kRecordRoom / 2 : 0;
  }

  // After the handshake every record is encrypted, and so has the type of data. Some versions of
  // OpenSSL skip an injected ChangeCipherSpec, where RFC 8446 has the connection fail.
  static void check_header(int is_sent, int, int type, const void* bytes, size_t, SSL* ssl, void*) {
    if (is_sent || type != SSL3_RT_HEADER || !of(ssl).is_established_) return;
    of(ssl).has_clear_record_ |= *static_cast<const uint8_t*>(bytes) != SSL3_RT_APPLICATION_DATA;
  }

  static int write(BIO* bio, const char* bytes, size_t size, size_t* written) {
    RecordBuffer& outgoing = of(bio).outgoing_;
    // Only an alert can find no memory reserved.
    if (size > outgoing.room() || !outgoing.try_reserve()) return 0;
    std::memcpy(outgoing.tail(), bytes, size);
    outgoing.grow(*written = size);
    return 1;
  }

  // OpenSSL is never told of the stream's end, which the session reports itself.
  static int read(BIO* bio, char* to, size_t size, size_t* received) {
    TlsSession& self = of(bio);
    BIO_clear_retry_flags(bio);
    *received = 0;
    if (!self.reads_ahead_) {
      self.last_read_ = self.read_socket(to, size, *received);
      if (!self.is_established_ && !self.is_plausible_handshake({to, *received})) {
        return *received = 0;
      }
    } else if (!self.incoming_.empty()) {
      *received = std::min(size, self.incoming_.bytes().size());
      std::memcpy(to, self.incoming_.bytes().data(), *received);
      self.incoming_.consume(*received);
    }
    if (!*received) BIO_set_retry_read(bio);
    return *received != 0;
  }

  static long control(BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH; }

  static const BIO_METHOD* bio_method() {
    static const BIO_METHOD* const method = [] {
      BIO_METHOD* made = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "commlib");
      require_openssl(made && BIO_meth_set_write_ex(made, write) &&
                          BIO_meth_set_read_ex(made, read) && BIO_meth_set_ctrl(made, control),
                      "start TLS");
      return made;
    }();
    return method;
  }

  // openssl.cnf has been applied to a new context, so this sets all that it may have changed.
  static bool configure(SSL_CTX* context) {
    SSL_CTX_clear_options(context, ~uint64_t{0});
    SSL_CTX_set_options(context, SSL_OP_NO_TICKET | SSL_OP_NO_COMPRESSION);
    SSL_CTX_set_security_level(context, 2);
    // With SSL_MODE_RELEASE_BUFFERS, each record would need an allocation, which may fail.
    SSL_CTX_set_mode(context, SSL_MODE_AUTO_RETRY);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    // A server that answers with a certificate, whichever it is, does not hold the key.
    SSL_CTX_set_cert_verify_callback(context, [](X509_STORE_CTX*, void*) { return 0; }, nullptr);
    SSL_CTX_set_psk_use_session_callback(context, offer_psk);
    SSL_CTX_set_psk_find_session_callback(context, find_psk);
    SSL_CTX_set_alpn_select_cb(context, choose_protocol, nullptr);
    SSL_CTX_set_record_padding_callback(context, padding);
    SSL_CTX_set_msg_callback(context, check_header);
    return SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
           SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) &&
           SSL_CTX_set_ciphersuites(context, kSuiteName) &&
           SSL_CTX_set1_groups_list(context, "X25519") &&
           SSL_CTX_set1_sigalgs_list(context, "ed25519") && SSL_CTX_set_num_tickets(context, 0) &&
           SSL_CTX_set_max_early_data(context, 0) && SSL_CTX_set_block_padding(context, 0);
  }

  static SSL_CTX* context() {
    static SSL_CTX* current = nullptr;
    static OSSL_LIB_CTX* made_from = nullptr;
    if (OSSL_LIB_CTX* const library = openssl_context(); made_from != library) {
      Owned<SSL_CTX, SSL_CTX_free> made(SSL_CTX_new_ex(library, nullptr, TLS_method()));
      require_openssl(made && configure(made.get()), "start TLS");
      current = made.release();
      made_from = library;
    }
    return current;
  }
};

TlsSession::TlsSession(int socket, bool is_server, const Digest& key, std::string label,
                       bool allow_clear)
    : socket_(socket), key_(key), label_(std::move(label)), allows_clear_(allow_clear) {
  if (label_.empty() || label_.size() > kMaxLabel) {
    throw Error{COMMLIB_BAD_VALUE, cat("a key's label must have from 1 to ", kMaxLabel,
                                       " characters, not ", label_.size())};
  }
  const OpenSslSetup setup;
  setup.require_allowed();
  Owned<SSL, SSL_free> ssl(SSL_new(Callbacks::context()));
  BIO* const bio = ssl ? BIO_new(Callbacks::bio_method()) : nullptr;
  require_openssl(bio, "start a TLS connection");
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl.get(), bio, bio);
  const std::string_view offers = allows_clear_ ? kClearOrEncrypted : kEncryptedOnly;
  require_openssl(SSL_set_app_data(ssl.get(), this) &&
                      SSL_set_alpn_protos(ssl.get(), unsigned_bytes(offers), offers.size()) == 0,
                  "start a TLS connection");
  SSL_set_verify(ssl.get(), is_server ? SSL_VERIFY_NONE : SSL_VERIFY_PEER, nullptr);
  (is_server ? SSL_set_accept_state : SSL_set_connect_state)(ssl.get());
  ssl_ = ssl.release();
}

TlsSession::~TlsSession() {
  if (!ssl_) return;
  if (const OpenSslSetup setup; setup.is_allowed()) SSL_free(ssl_);
}

// The stream starts with a record's header, and then the type and the length of a message, for
// which OpenSSL would allocate up to 128 KiB at once. The record must hold all of that length.
bool TlsSession::is_plausible_handshake(std::span<const char> bytes) {
  for (const uint8_t byte : bytes) {
    if (handshake_bytes_ < first_bytes_.size()) first_bytes_[handshake_bytes_] = byte;
    ++handshake_bytes_;
  }
  const auto& [type, major, minor, record_high, record_low, message, top, high, low] = first_bytes_;
  if (handshake_bytes_ < first_bytes_.size() || type == SSL3_RT_ALERT) {
    return handshake_bytes_ < first_bytes_.size();
  }
  return handshake_bytes_ <= kMaxHandshake && type == SSL3_RT_HANDSHAKE &&
         (record_high << 8 | record_low) >= 4 &&
         size_t(top << 16 | high << 8 | low) < kMaxHandshake;
}

TlsSession::Result TlsSession::handshake() {
  if (failure_) return failure_;
  if (!is_established_) {
    const OpenSslSetup setup;
    if (!setup.is_allowed()) return COMMLIB_TLS_PENDING;
    last_read_ = COMMLIB_TLS_OK;
    outgoing_.reserve();
    if (SSL_do_handshake(ssl_) == 1) {
      if (!SSL_session_reused(ssl_)) return fail(COMMLIB_TLS_WRONG_LABEL);
      is_established_ = true;
    } else if (!last_read_) {
      return fail(handshake_failure());
    }
  }
  if (!is_established_ && last_read_ == COMMLIB_TLS_ENDED) {
    errno = read_errno_;
    return COMMLIB_TLS_ENDED;
  }
  const Result flushed = flush();
  return flushed || is_established_ ? flushed : COMMLIB_TLS_PENDING;
}

TlsSession::Result TlsSession::handshake_failure() const {
  while (const unsigned long error = ERR_get_error()) {
    if (ERR_GET_LIB(error) != ERR_LIB_SSL) continue;
    switch (ERR_GET_REASON(error)) {
      case SSL_R_BINDER_DOES_NOT_VERIFY:
      // What a server answers to that, before and since OpenSSL 3.2.
      case SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER:
      case SSL_R_TLSV1_ALERT_DECRYPT_ERROR:
        return COMMLIB_TLS_WRONG_KEY;
      case SSL_R_DECRYPTION_FAILED_OR_BAD_RECORD_MAC:
      case SSL_R_SSLV3_ALERT_BAD_RECORD_MAC:
        return COMMLIB_TLS_CORRUPTED;
    }
  }
  return has_matched_label_ ? COMMLIB_TLS_CORRUPTED : COMMLIB_TLS_WRONG_LABEL;
}

// OpenSSL has written an alert, which tells the peer.
TlsSession::Result TlsSession::fail(Result result) {
  ERR_clear_error();
  flush();
  outgoing_.clear();
  incoming_.clear();
  has_plaintext_ = false;
  return failure_ = result;
}

void TlsSession::start_traffic() {
  reads_ahead_ = true;
  if (!allows_clear_) return;
  const OpenSslSetup setup;
  if (!setup.is_allowed()) return;
  const uint8_t* protocol = nullptr;
  unsigned size = 0;
  SSL_get0_alpn_selected(ssl_, &protocol, &size);
  if (std::string_view(reinterpret_cast<const char*>(protocol), size) == kClearName) {
    SSL_free(std::exchange(ssl_, nullptr));
  }
}

TlsSession::Result TlsSession::send(std::span<const iovec> pieces, size_t& taken) {
  taken = 0;
  if (!ssl_) {
    msghdr message = {};
    message.msg_iov = const_cast<iovec*>(pieces.data());
    message.msg_iovlen = std::min<size_t>(pieces.size(), IOV_MAX);
    const ssize_t sent = sendmsg(socket_, &message, MSG_NOSIGNAL);
    if (sent < 0) return would_block() ? COMMLIB_TLS_PENDING : COMMLIB_TLS_ENDED;
    bytes_sent_ += taken = sent;
    return COMMLIB_TLS_OK;
  }
  if (const Result result = flush()) return result;
  {
    const OpenSslCall call;
    if (!call.is_allowed()) return COMMLIB_TLS_PENDING;
    if (!encrypt(pieces, taken)) return fail(COMMLIB_TLS_CORRUPTED);
  }
  return flush() == COMMLIB_TLS_ENDED ? COMMLIB_TLS_ENDED : COMMLIB_TLS_OK;
}

// Short pieces are joined with what follows them, so that a header needs no record of its own.
bool TlsSession::encrypt(std::span<const iovec> pieces, size_t& taken) {
  outgoing_.reserve();
  if (records_with_key_ >= kMaxRecordsWithKey && !update_key()) return false;
  while (!pieces.empty() && !pieces.back().iov_len) pieces = pieces.first(pieces.size() - 1);
  char joined[kRecordSize];
  for (size_t offset = 0; !pieces.empty() && outgoing_.room() >= kRecordRoom;) {
    const char* record = static_cast<const char*>(pieces[0].iov_base) + offset;
    const bool joins = pieces.size() > 1 && pieces[0].iov_len - offset < kRecordSize;
    size_t size = 0;
    do {
      const size_t part = std::min(pieces[0].iov_len - offset, kRecordSize - size);
      if (joins && part) {
        std::memcpy(joined + size, static_cast<const char*>(pieces[0].iov_base) + offset, part);
      }
      size += part;
      if ((offset += part) == pieces[0].iov_len) {
        pieces = pieces.subspan(1);
        offset = 0;
      }
    } while (joins && size < kRecordSize && !pieces.empty());
    if (!SSL_write_ex(ssl_, joins ? joined : record, size, &size)) return false;
    taken += size;
    ++records_with_key_;
  }
  return true;
}

bool TlsSession::update_key() {
  outgoing_.reserve();
  records_with_key_ = 0;
  return SSL_key_update(ssl_, SSL_KEY_UPDATE_NOT_REQUESTED) && SSL_do_handshake(ssl_) == 1;
}

TlsSession::Result TlsSession::pad() {
  if (!ssl_) return COMMLIB_TLS_OK;
  if (const Result result = flush()) return result;
  {
    const OpenSslCall call;
    if (!call.is_allowed()) return COMMLIB_TLS_PENDING;
    if (!update_key() || !update_key()) return fail(COMMLIB_TLS_CORRUPTED);
  }
  return flush() == COMMLIB_TLS_ENDED ? COMMLIB_TLS_ENDED : COMMLIB_TLS_OK;
}

TlsSession::Result TlsSession::flush() {
  if (failure_) return failure_;
  if (is_inherited()) write_errno_ = ENOTCONN;
  if (!outgoing_.empty() && !write_errno_) {
    const std::span<char> bytes = outgoing_.bytes();
    const ssize_t sent = ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      outgoing_.consume(sent);
      bytes_sent_ += sent;
    } else if (!would_block()) {
      write_errno_ = errno;
    }
  }
  if (!write_errno_ && has_unsent()) return COMMLIB_TLS_PENDING;
  outgoing_.clear();
  if (!write_errno_) return COMMLIB_TLS_OK;
  errno = write_errno_;
  return COMMLIB_TLS_ENDED;
}

TlsSession::Result TlsSession::read_socket(void* to, size_t size, size_t& received) {
  const ssize_t got = recv(socket_, to, size, 0);
  received = std::max<ssize_t>(got, 0);
  if (got > 0) return COMMLIB_TLS_OK;
  if (got < 0 && would_block()) return COMMLIB_TLS_PENDING;
  errno = read_errno_ = got ? errno : 0;
  return COMMLIB_TLS_ENDED;
}

TlsSession::Result TlsSession::read_ahead() {
  incoming_.reserve();
  size_t received = 0;
  const Result result = read_socket(incoming_.tail(), incoming_.room(), received);
  incoming_.grow(received);
  return result;
}

TlsSession::Result TlsSession::receive(void* to, size_t size, size_t& received) {
  received = 0;
  if (!size) return COMMLIB_TLS_OK;
  if (!ssl_) return read_socket(to, size, received);
  if (failure_) return failure_;
  if (is_inherited()) return errno = ENOTCONN, COMMLIB_TLS_ENDED;
  while (!received) {
    if (reads_ahead_ && !has_read_ahead()) {
      if (const Result result = read_ahead()) return result;
    }
    const OpenSslCall call;
    if (!call.is_allowed()) return COMMLIB_TLS_PENDING;
    do {
      size_t got = 0;
      const bool has_read =
          SSL_read_ex(ssl_, static_cast<char*>(to) + received, size - received, &got);
      // What came with the bad bytes is not handed out either.
      if (has_clear_record_ || (!has_read && !SSL_want_read(ssl_))) {
        return received = 0, fail(COMMLIB_TLS_CORRUPTED);
      }
      if (!has_read && !reads_ahead_) return errno = read_errno_, last_read_;
      received += got;
      has_plaintext_ = received == size && SSL_pending(ssl_);
    } while (received < size && !incoming_.empty());
  }
  return COMMLIB_TLS_OK;
}

short TlsSession::events() const { return has_unsent() ? POLLIN | POLLOUT : POLLIN; }

}  // namespace commlib
