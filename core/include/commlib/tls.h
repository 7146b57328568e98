/* TLS 1.3 with a pre-shared key, and the few primitives that set such keys up. All of it is
 * OpenSSL's. The core, the Python package and the plugins use this one implementation. */
#ifndef COMMLIB_TLS_H
#define COMMLIB_TLS_H

#include <sys/uio.h>

#include "commlib/commlib.h"

#ifdef __cplusplus
extern "C" {
#endif

#define COMMLIB_KEY_SIZE 32

/* The name, version and date of the OpenSSL that the library uses, which may be a private copy. */
COMMLIB_API const char* commlib_openssl_version(void);

/* ---- Connections ---- */

/* One end of a connection. No call waits, and only one thread at a time may use it. In a forked
 * child, an encrypted one gives COMMLIB_TLS_ENDED, and leaves the socket alone. */
typedef struct commlib_tls commlib_tls;

typedef enum commlib_tls_result {
  COMMLIB_TLS_OK = 0,
  COMMLIB_TLS_PENDING = 1,     /* poll the socket for commlib_tls_events, and call again */
  COMMLIB_TLS_ENDED = 2,       /* the connection was closed or reset; errno is zero if closed */
  COMMLIB_TLS_WRONG_KEY = 3,   /* the peer has this label, but another key */
  COMMLIB_TLS_WRONG_LABEL = 4, /* the peer belongs to another job, or is not commlib */
  COMMLIB_TLS_CORRUPTED = 5    /* bytes were altered, replayed or injected; this is permanent */
} commlib_tls_result;

typedef struct commlib_tls_config {
  size_t struct_size; /* sizeof(commlib_tls_config) */
  int32_t socket;     /* a non-blocking, connected stream socket, which the caller closes */
  int32_t is_server;
  const uint8_t* key; /* COMMLIB_KEY_SIZE bytes */
  const char* label;  /* names the key; it travels in clear, and has 1 to 64 characters */
  /* Traffic is encrypted unless both ends allow it to be clear, which an end does if this is set or
   * its peer is on loopback or a Unix socket. The handshake authenticates both ends regardless. */
  int32_t allow_clear;
  uint32_t reserved; /* zero */
} commlib_tls_config;

COMMLIB_API commlib_status commlib_tls_create(const commlib_tls_config* config, commlib_tls** tls);
COMMLIB_API void commlib_tls_destroy(commlib_tls* tls);
/* COMMLIB_TLS_OK once the peer has proved that it holds the key now. */
COMMLIB_API commlib_tls_result commlib_tls_handshake(commlib_tls* tls);
/* After the handshake. If it is zero, the caller may as well use the socket directly. */
COMMLIB_API int commlib_tls_is_encrypted(const commlib_tls* tls);

/* Takes a prefix of `pieces`, and stores its size in `taken`. The caller may reuse that memory at
 * once. COMMLIB_TLS_PENDING means that nothing was taken. Taken bytes may still wait here for room
 * in the socket, until commlib_tls_flush or a later send gets them out. */
COMMLIB_API commlib_tls_result commlib_tls_send(commlib_tls* tls, const struct iovec* pieces,
                                                size_t count, size_t* taken);
/* COMMLIB_TLS_OK once the kernel has all that was taken. */
COMMLIB_API commlib_tls_result commlib_tls_flush(commlib_tls* tls);
/* Sends 17 KB that the peer's commlib_tls_receive checks and discards. If the last record was cut,
 * dropped or given a longer length, the peer would wait for more; this makes it fail instead. So
 * call it once when a connection falls idle. Its results and its flushing are those of a send. */
COMMLIB_API commlib_tls_result commlib_tls_pad(commlib_tls* tls);
/* Stores at least one authenticated byte, or else returns something other than COMMLIB_TLS_OK. It
 * reads ahead, so wait for POLLIN only after it has returned COMMLIB_TLS_PENDING. */
COMMLIB_API commlib_tls_result commlib_tls_receive(commlib_tls* tls, void* to, size_t size,
                                                   size_t* received);
/* POLLIN, with POLLOUT while there is something to flush. */
COMMLIB_API short commlib_tls_events(const commlib_tls* tls);

/* ---- Keys ---- */

/* HMAC-SHA-256 of `pieces`, joined. It derives keys, and authenticates what travels outside TLS. */
COMMLIB_API commlib_status commlib_hmac(const void* key, size_t key_size,
                                        const struct iovec* pieces, size_t count,
                                        uint8_t tag[COMMLIB_KEY_SIZE]);

/* For a launcher's channel, which others can read but not write to. Each side makes a key pair
 * (X25519), and sends its public key. Both then get the same key from commlib_key_agree. */
COMMLIB_API commlib_status commlib_key_pair(uint8_t private_key[COMMLIB_KEY_SIZE],
                                            uint8_t public_key[COMMLIB_KEY_SIZE]);
COMMLIB_API commlib_status commlib_key_agree(const uint8_t private_key[COMMLIB_KEY_SIZE],
                                             const uint8_t peer_public_key[COMMLIB_KEY_SIZE],
                                             uint8_t key[COMMLIB_KEY_SIZE]);

/* AES key wrap (RFC 3394), with which one key is sent under another. Unwrapping fails with
 * COMMLIB_BAD_VALUE if the bytes were altered, or `key` is another. */
#define COMMLIB_WRAPPED_KEY_SIZE 40
COMMLIB_API commlib_status commlib_key_wrap(const uint8_t key[COMMLIB_KEY_SIZE],
                                            const uint8_t plain[COMMLIB_KEY_SIZE],
                                            uint8_t wrapped[COMMLIB_WRAPPED_KEY_SIZE]);
COMMLIB_API commlib_status commlib_key_unwrap(const uint8_t key[COMMLIB_KEY_SIZE],
                                              const uint8_t wrapped[COMMLIB_WRAPPED_KEY_SIZE],
                                              uint8_t plain[COMMLIB_KEY_SIZE]);

#ifdef __cplusplus
}
#endif

#endif
