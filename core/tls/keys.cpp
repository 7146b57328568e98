#include "tls/keys.h"

#include <openssl/core_names.h>
#include <openssl/evp.h>
#include <openssl/kdf.h>

#include <algorithm>
#include <string>

#include "base/bytes.h"
#include "base/error.h"
#include "tls/openssl.h"

namespace commlib {
namespace {

using AsymmetricKey = Owned<EVP_PKEY, EVP_PKEY_free>;

// A guess at the key of a TLS handshake takes about six HMACs.
constexpr unsigned kFingerprintIterations = 64;

OSSL_PARAM sha256_parameter() {
  return OSSL_PARAM_construct_utf8_string(OSSL_ALG_PARAM_DIGEST, const_cast<char*>("SHA256"), 0);
}

Digest public_part(const AsymmetricKey& key) {
  Digest part;
  size_t size = part.size();
  require_openssl(key && EVP_PKEY_get_raw_public_key(key.get(), part.data(), &size),
                  "make an X25519 key");
  return part;
}

// Returns false if OpenSSL rejects the input.
bool run_key_wrap(const Digest& key, bool wraps, std::span<const uint8_t> input,
                  std::span<uint8_t> output) {
  const OpenSslSetup setup;
  setup.require_allowed();
  const Owned<EVP_CIPHER, EVP_CIPHER_free> cipher(
      EVP_CIPHER_fetch(openssl_context(), "AES-256-WRAP", nullptr));
  const Owned<EVP_CIPHER_CTX, EVP_CIPHER_CTX_free> state(EVP_CIPHER_CTX_new());
  require_openssl(cipher && state &&
                      EVP_CipherInit_ex2(state.get(), cipher.get(), key.data(), nullptr, wraps, {}),
                  "start AES key wrap");
  uint8_t result[COMMLIB_WRAPPED_KEY_SIZE + 8];  // OpenSSL asks for one block more than the input
  int size = 0;
  if (EVP_CipherUpdate(state.get(), result, &size, input.data(), int(input.size())) <= 0 ||
      size != std::ssize(output)) {
    return false;
  }
  std::copy_n(result, size, output.data());
  return true;
}

}  // namespace

Digest hmac(std::string_view key, std::span<const iovec> pieces) {
  const OpenSslCall call;
  Owned<EVP_MAC_CTX, EVP_MAC_CTX_free> state;
  {
    const OpenSslSetup setup;
    setup.require_allowed();
    const Owned<EVP_MAC, EVP_MAC_free> mac(EVP_MAC_fetch(openssl_context(), "HMAC", nullptr));
    if (mac) state.reset(EVP_MAC_CTX_new(mac.get()));
    const OSSL_PARAM parameters[] = {sha256_parameter(), OSSL_PARAM_construct_end()};
    // OpenSSL takes a null key to mean the previous one.
    const auto* bytes = reinterpret_cast<const uint8_t*>(key.empty() ? "" : key.data());
    require_openssl(state && EVP_MAC_init(state.get(), bytes, key.size(), parameters),
                    "start an HMAC");
  }
  for (const auto& [start, size] : pieces) {
    require_openssl(!size || EVP_MAC_update(state.get(), static_cast<uint8_t*>(start), size),
                    "compute an HMAC");
  }
  Digest tag;
  size_t size = 0;
  require_openssl(EVP_MAC_final(state.get(), tag.data(), &size, tag.size()), "compute an HMAC");
  return tag;
}

Digest hmac(std::string_view key, std::string_view message) {
  const iovec whole = {const_cast<char*>(message.data()), message.size()};
  return hmac(key, std::span(&whole, 1));
}

Digest key_fingerprint(const Digest& key) {
  const OpenSslSetup setup;
  setup.require_allowed();
  const Owned<EVP_KDF, EVP_KDF_free> kdf(EVP_KDF_fetch(openssl_context(), "PBKDF2", nullptr));
  const Owned<EVP_KDF_CTX, EVP_KDF_CTX_free> state(kdf ? EVP_KDF_CTX_new(kdf.get()) : nullptr);
  Digest password = key, fingerprint;
  std::string salt = "commlib key fingerprint";
  unsigned iterations = kFingerprintIterations;
  int is_pkcs5 = 1;  // or OpenSSL may insist on the iterations that a password would need
  const OSSL_PARAM parameters[] = {
      sha256_parameter(),
      OSSL_PARAM_construct_int(OSSL_KDF_PARAM_PKCS5, &is_pkcs5),
      OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_PASSWORD, password.data(), password.size()),
      OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_SALT, salt.data(), salt.size()),
      OSSL_PARAM_construct_uint(OSSL_KDF_PARAM_ITER, &iterations),
      OSSL_PARAM_construct_end()};
  require_openssl(
      state && EVP_KDF_derive(state.get(), fingerprint.data(), fingerprint.size(), parameters) > 0,
      "derive a key");
  return fingerprint;
}

KeyPair make_key_pair() {
  const OpenSslSetup setup;
  setup.require_allowed();
  const AsymmetricKey key(EVP_PKEY_Q_keygen(openssl_context(), nullptr, "X25519"));
  KeyPair pair = {{}, public_part(key)};
  size_t size = pair.private_key.size();
  require_openssl(EVP_PKEY_get_raw_private_key(key.get(), pair.private_key.data(), &size),
                  "make an X25519 key");
  return pair;
}

// As RFC 7748 advises, the key is derived from the shared secret and both public keys.
Digest agree_on_key(const Digest& private_key, const Digest& peer_public_key) {
  Digest shared;
  std::array<Digest, 2> public_keys;
  {
    const OpenSslSetup setup;
    setup.require_allowed();
    OSSL_LIB_CTX* const context = openssl_context();
    const AsymmetricKey mine(EVP_PKEY_new_raw_private_key_ex(
        context, "X25519", nullptr, private_key.data(), private_key.size()));
    const AsymmetricKey peer(EVP_PKEY_new_raw_public_key_ex(
        context, "X25519", nullptr, peer_public_key.data(), peer_public_key.size()));
    public_keys = {public_part(mine), public_part(peer)};
    const Owned<EVP_PKEY_CTX, EVP_PKEY_CTX_free> state(
        EVP_PKEY_CTX_new_from_pkey(context, mine.get(), nullptr));
    require_openssl(state && EVP_PKEY_derive_init(state.get()) > 0, "start X25519");
    size_t size = shared.size();
    if (EVP_PKEY_derive_set_peer(state.get(), peer.get()) <= 0 ||
        EVP_PKEY_derive(state.get(), shared.data(), &size) <= 0) {
      throw Error{COMMLIB_BAD_VALUE, "the peer's public key is not a valid X25519 key"};
    }
  }
  std::ranges::sort(public_keys);
  return hmac(bytes_of(shared), bytes_of(public_keys));
}

WrappedKey wrap_key(const Digest& key, const Digest& plain) {
  WrappedKey wrapped;
  if (!run_key_wrap(key, true, plain, wrapped)) throw Error{COMMLIB_FAILED, "cannot wrap a key"};
  return wrapped;
}

Digest unwrap_key(const Digest& key, const WrappedKey& wrapped) {
  Digest plain;
  if (!run_key_wrap(key, false, wrapped, plain)) {
    throw Error{COMMLIB_BAD_VALUE, "the wrapped key was altered, or was wrapped with another key"};
  }
  return plain;
}

}  // namespace commlib
