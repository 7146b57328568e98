// Derives, agrees on and wraps keys, with OpenSSL's primitives. See commlib/tls.h.
#pragma once

#include <sys/uio.h>

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "commlib/tls.h"

namespace commlib {

using Digest = std::array<uint8_t, COMMLIB_KEY_SIZE>;
using WrappedKey = std::array<uint8_t, COMMLIB_WRAPPED_KEY_SIZE>;

Digest hmac(std::string_view key, std::span<const iovec> pieces);
Digest hmac(std::string_view key, std::string_view message);

// Tells whether two keys are equal, and may be published. To check a guess against it takes more
// work than to check one against a recorded handshake.
Digest key_fingerprint(const Digest& key);

struct KeyPair {
  Digest private_key, public_key;
};
KeyPair make_key_pair();
Digest agree_on_key(const Digest& private_key, const Digest& peer_public_key);

WrappedKey wrap_key(const Digest& key, const Digest& plain);
Digest unwrap_key(const Digest& key, const WrappedKey& wrapped);

}  // namespace commlib
