"""Both ends of a socket prove that they know the job's secret, in three messages of fixed size.

    server -> client   challenge   magic, the server's nonce
    client -> server   response    magic, its key's label, the client's nonce, the client's proof
    server -> client   proof       the server's proof, or zeros

The client proves first, so that an outsider who connects learns nothing to test guesses against.
"""

from __future__ import annotations

import hashlib
import hmac
import os

MAGIC = b"commlib\x03"  # The last byte is the version of this handshake and of all messages.
_NONCE_SIZE = 32
_LABEL_SIZE = 8
PROOF_SIZE = 32

CHALLENGE_SIZE = len(MAGIC) + _NONCE_SIZE
RESPONSE_SIZE = CHALLENGE_SIZE + _LABEL_SIZE + PROOF_SIZE
REFUSAL = bytes(PROOF_SIZE)

TIME_LIMIT = 10.0
"""Seconds that a handshake may take. A client that was too slow connects again."""


class LabelledKey(bytes):
    """A key for one of several jobs that share a secret, and may find each other's ports.

    The label is public. With it a server can drop another job's client, which then goes on looking,
    and still tell a client of its own job that its secret is wrong.
    """

    label: bytes

    def __new__(cls, key: bytes, job: str) -> LabelledKey:
        label = hashlib.sha256(job.encode()).digest()[:_LABEL_SIZE]
        self = super().__new__(cls, derive(key, b"job", label))
        self.label = label
        return self


def challenge() -> bytes:
    """Return the server's opening message."""
    return MAGIC + os.urandom(_NONCE_SIZE)


def respond(key: bytes, asked: bytes) -> tuple[bytes, bytes]:
    """Return a client's response to a challenge, and the proof that the server must give."""
    own = _opening(key) + os.urandom(_NONCE_SIZE)
    return own + derive(key, b"client", asked, own), derive(key, b"server", asked, own)


def verify(key: bytes, asked: bytes, response: bytes) -> bytes:
    """Return the server's answer to a response: its own proof, or `REFUSAL`.

    A ConnectionError means that the response is not meant for this job.
    """
    theirs, proof = response[:-PROOF_SIZE], response[-PROOF_SIZE:]
    if not theirs.startswith(_opening(key)):
        raise ConnectionError("another job")
    if hmac.compare_digest(proof, derive(key, b"client", asked, theirs)):
        return derive(key, b"server", asked, theirs)
    return REFUSAL


def derive(key: bytes, purpose: bytes, *parts: bytes) -> bytes:
    """Return a key or a proof. `purpose` keeps one from being replayed as another."""
    return hmac.digest(key, b"".join((purpose, b"\0", *parts)), "sha256")


def _opening(key: bytes) -> bytes:
    return MAGIC + (key.label if isinstance(key, LabelledKey) else bytes(_LABEL_SIZE))
