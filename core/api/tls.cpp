// commlib/tls.h.
#include <openssl/crypto.h>

#include "api/handles.h"
#include "tls/keys.h"
#include "tls/session.h"

struct commlib_tls final : commlib::TlsSession {
  using TlsSession::TlsSession;

  bool is_open = false;
};

namespace commlib {
namespace {

void require_pointers(const auto*... pointers) {
  if ((!pointers || ...)) throw Error{COMMLIB_BAD_VALUE, "an argument is NULL"};
}

template <class Array = Digest>
Array read_key(const uint8_t* bytes) {
  Array key;
  std::copy_n(bytes, key.size(), key.data());
  return key;
}

// Finishes the handshake first, if the caller has not.
template <class Body>
commlib_tls_result after_handshake(commlib_tls* tls, Body body) try {
  if (!tls->is_open) {
    if (const commlib_tls_result result = tls->handshake()) return result;
    tls->start_traffic();
    tls->is_open = true;
  }
  return body();
} catch (const std::bad_alloc&) {
  errno = ENOMEM;
  return COMMLIB_TLS_ENDED;
}

}  // namespace
}  // namespace commlib

using namespace commlib;

const char* commlib_openssl_version() { return OpenSSL_version(OPENSSL_VERSION); }

commlib_status commlib_tls_create(const commlib_tls_config* given, commlib_tls** tls) {
  return guarded([&] {
    require_pointers(given, tls);
    *tls = nullptr;
    const commlib_tls_config config = read_sized(given);
    require_pointers(config.key, config.label);
    *tls = new commlib_tls(config.socket, config.is_server, read_key(config.key), config.label,
                           config.allow_clear || has_local_peer(config.socket));
  });
}

void commlib_tls_destroy(commlib_tls* tls) { delete tls; }

commlib_tls_result commlib_tls_handshake(commlib_tls* tls) {
  return after_handshake(tls, [] { return COMMLIB_TLS_OK; });
}

int commlib_tls_is_encrypted(const commlib_tls* tls) { return tls->is_encrypted(); }

commlib_tls_result commlib_tls_send(commlib_tls* tls, const iovec* pieces, size_t count,
                                    size_t* taken) {
  *taken = 0;
  return after_handshake(tls, [&] { return tls->send({pieces, count}, *taken); });
}

commlib_tls_result commlib_tls_flush(commlib_tls* tls) { return tls->flush(); }

commlib_tls_result commlib_tls_pad(commlib_tls* tls) {
  return after_handshake(tls, [&] { return tls->pad(); });
}

commlib_tls_result commlib_tls_receive(commlib_tls* tls, void* to, size_t size, size_t* received) {
  *received = 0;
  return after_handshake(tls, [&] { return tls->receive(to, size, *received); });
}

short commlib_tls_events(const commlib_tls* tls) { return tls->events(); }

commlib_status commlib_hmac(const void* key, size_t key_size, const iovec* pieces, size_t count,
                            uint8_t tag[COMMLIB_KEY_SIZE]) {
  return guarded([&] {
    require_pointers(key_size ? key : tag, tag);
    if (count) require_pointers(pieces);
    const std::string_view text(static_cast<const char*>(key), key_size);
    std::ranges::copy(hmac(text, std::span(pieces, count)), tag);
  });
}

commlib_status commlib_key_pair(uint8_t private_key[COMMLIB_KEY_SIZE],
                                uint8_t public_key[COMMLIB_KEY_SIZE]) {
  return guarded([&] {
    require_pointers(private_key, public_key);
    const KeyPair pair = make_key_pair();
    std::ranges::copy(pair.private_key, private_key);
    std::ranges::copy(pair.public_key, public_key);
  });
}

commlib_status commlib_key_agree(const uint8_t private_key[COMMLIB_KEY_SIZE],
                                 const uint8_t peer_public_key[COMMLIB_KEY_SIZE],
                                 uint8_t key[COMMLIB_KEY_SIZE]) {
  return guarded([&] {
    require_pointers(private_key, peer_public_key, key);
    std::ranges::copy(agree_on_key(read_key(private_key), read_key(peer_public_key)), key);
  });
}

commlib_status commlib_key_wrap(const uint8_t key[COMMLIB_KEY_SIZE],
                                const uint8_t plain[COMMLIB_KEY_SIZE],
                                uint8_t wrapped[COMMLIB_WRAPPED_KEY_SIZE]) {
  return guarded([&] {
    require_pointers(key, plain, wrapped);
    std::ranges::copy(wrap_key(read_key(key), read_key(plain)), wrapped);
  });
}

commlib_status commlib_key_unwrap(const uint8_t key[COMMLIB_KEY_SIZE],
                                  const uint8_t wrapped[COMMLIB_WRAPPED_KEY_SIZE],
                                  uint8_t plain[COMMLIB_KEY_SIZE]) {
  return guarded([&] {
    require_pointers(key, wrapped, plain);
    std::ranges::copy(unwrap_key(read_key(key), read_key<WrappedKey>(wrapped)), plain);
  });
}
