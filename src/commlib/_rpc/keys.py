"""Deriving keys, and sending one through a channel that others can read. OpenSSL does the work."""

from __future__ import annotations

import ctypes
import fcntl
import os

from ..errors import CommError
from . import library

KEY_SIZE = 32
"""The bytes in a derived key, a tag, a public key, and a key that is wrapped or sealed."""
WRAPPED_SIZE = 40


def hmac(key: bytes, message: bytes) -> bytes:
    """Return the HMAC-SHA-256 of `message`. Compare tags with `hmac.compare_digest`."""
    piece = library.Piece(library.address_of(message), len(message))
    tag = ctypes.create_string_buffer(KEY_SIZE)
    library.check(library.load().commlib_hmac(key, len(key), ctypes.byref(piece), 1, tag))
    return tag.raw


def derive(key: bytes, purpose: bytes, *parts: bytes) -> bytes:
    """Return a key or a tag. No other `purpose` or list of `parts` gives the same."""
    return hmac(key, b"".join(b"%d:%b" % (len(part), part) for part in (purpose, *parts)))


def wrap(key: bytes, secret: bytes) -> bytes:
    """Return a `secret` of `KEY_SIZE` bytes, encrypted and authenticated under any `key`."""
    if len(secret) != KEY_SIZE:
        raise ValueError(f"a secret to send must have {KEY_SIZE} bytes, not {len(secret)}")
    wrapped = ctypes.create_string_buffer(WRAPPED_SIZE)
    library.check(library.load().commlib_key_wrap(derive(key, b"wrap"), secret, wrapped))
    return wrapped.raw


def unwrap(key: bytes, wrapped: bytes) -> bytes:
    """Undo `wrap`. Other bytes, or another key, raise CommError."""
    secret = ctypes.create_string_buffer(KEY_SIZE)
    unwrap_into = library.load().commlib_key_unwrap
    if len(wrapped) != WRAPPED_SIZE or unwrap_into(derive(key, b"wrap"), wrapped, secret):
        raise CommError("the job's secret was altered on its way, or was meant for another process")
    return secret.raw


class KeyPair:
    """A new X25519 key pair. Send `public` through a channel that others cannot write to.

    The object cannot be pickled, so that the private key is never sent by mistake.
    """

    def __init__(self) -> None:
        self._private = ctypes.create_string_buffer(KEY_SIZE)
        public = ctypes.create_string_buffer(KEY_SIZE)
        library.check(library.load().commlib_key_pair(self._private, public))
        self.public = public.raw

    @classmethod
    def kept_in(cls, path: str) -> KeyPair:
        """Return the pair in a file that only this user can read. The first caller makes it."""
        pair = cls()
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            if len(stored := file.read()) == 2 * KEY_SIZE:
                pair._private.raw, pair.public = stored[:KEY_SIZE], stored[KEY_SIZE:]
            else:
                file.seek(0)
                file.write(pair._private.raw + pair.public)
        return pair

    def shared_key(self, peer: bytes) -> bytes:
        """Return the key that only this pair and the one whose public key is `peer` can compute."""
        if len(peer) != KEY_SIZE:
            raise CommError(f"a peer's public key must have {KEY_SIZE} bytes, not {len(peer)}")
        key = ctypes.create_string_buffer(KEY_SIZE)
        library.check(library.load().commlib_key_agree(self._private, peer, key))
        return derive(key.raw, b"pair", *sorted((self.public, peer)))

    def seal(self, secret: bytes, receiver: bytes) -> bytes:
        """Return a `secret` of `KEY_SIZE` bytes, for the pair whose public key is `receiver`."""
        return wrap(derive(self.shared_key(receiver), b"from", self.public), secret)

    def unseal(self, sealed: bytes, sender: bytes) -> bytes:
        """Undo `seal`. It raises CommError unless the pair whose public key is `sender` did it."""
        return unwrap(derive(self.shared_key(sender), b"from", sender), sealed)

    def __reduce__(self) -> str:
        raise TypeError("a KeyPair cannot be pickled; send its public key")
