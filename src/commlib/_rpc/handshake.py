"""Turns a connected socket into a channel, once both ends have proved a key in TLS."""

from __future__ import annotations

import select
import socket
from collections.abc import Callable
from typing import Union

from . import keys
from .channel import VERSION, Channel
from .tls import Session

TIME_LIMIT = 10.0
"""Seconds that a handshake may take. A client that was too slow connects again."""

NAME_SIZE = 512
# From the server. In TLS a client finishes first, and a crowded server may yet drop it.
_ACCEPTED = b"!"
_LABEL = f"commlib-rpc-{VERSION}"


class NamedKey(bytes):
    """A client's key for a server that has a `KeyLookup`. The name is sent first, in clear."""

    name: str

    def __new__(cls, key: bytes, name: str) -> NamedKey:
        self = super().__new__(cls, key)
        self.name = name
        return self


KeyLookup = Callable[[str], Union[bytes, None]]
"""For a server whose clients each have a key of their own. It gets the name that a client has sent,
which nothing has proved yet. It returns the key, or None to be asked again soon, or raises OSError.
"""


class Handshake:
    """Owns a connected socket until `advance` returns its channel."""

    def __init__(self, connection: socket.socket, key: bytes | KeyLookup, is_server: bool) -> None:
        self.socket = connection
        connection.setblocking(False)
        self._key, self._is_server = key, is_server
        self._name = b""
        self._session: Session | None = None
        self._channel: Channel | None = None

    @property
    def awaits_key(self) -> bool:
        """Whether the `KeyLookup` has to be asked again. No event tells when."""
        return self._session is None and len(self._name) == NAME_SIZE

    @property
    def events(self) -> dict[int, int]:
        if self._channel is not None:
            return self._channel.events
        if self._session is not None:
            return {self.socket.fileno(): self._session.events}
        return {} if self.awaits_key else {self.socket.fileno(): select.POLLIN}

    def advance(self) -> Channel | None:
        """Return the channel if both ends have proved the key. A failure is an OSError."""
        if self._channel is None:
            self._channel = self._prove()
        if self._channel is None:
            return None
        if self._is_server:
            self._channel.write(_ACCEPTED)
        elif self._channel.read(len(_ACCEPTED)) is None:
            return None
        return self._channel

    def close(self) -> None:
        if self._session is not None:
            self._session.close()
        self.socket.close()

    def _prove(self) -> Channel | None:
        if callable(self._key):
            if (found := self._look_up(self._key)) is None:
                return None
            self._key = found
        if self._session is None:
            self._session = self._begin(self._key)
        if not self._session.handshake():
            return None
        if self._session.is_encrypted:
            return Channel(self.socket, self._key, self._session)
        self._session.close()
        return Channel(self.socket, self._key)

    def _begin(self, key: bytes) -> Session:
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if isinstance(key, NamedKey) and not self._is_server:
            # A new socket has room for it.
            self.socket.sendall(key.name.encode().ljust(NAME_SIZE, b"\0"), socket.MSG_NOSIGNAL)
        return Session(self.socket, keys.derive(key, b"rpc"), _LABEL, self._is_server)

    def _look_up(self, lookup: KeyLookup) -> bytes | None:
        while len(self._name) < NAME_SIZE:
            try:
                data = self.socket.recv(NAME_SIZE - len(self._name))
            except BlockingIOError:
                return None
            if not data:
                raise ConnectionError("the connection was closed")
            self._name += data
        return lookup(self._name.rstrip(b"\0").decode("ascii", "replace"))
