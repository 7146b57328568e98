"""One end of a socket under TLS 1.3, with a pre-shared key. commlib/tls.h has the rules."""

from __future__ import annotations

import ctypes
import math
import os
import select
import socket
import threading
import time
import weakref

from ..errors import CommError
from . import library
from .endpoint import Endpoint
from .message import ProtocolError

_OK, _PENDING, _ENDED, _WRONG_KEY, _WRONG_LABEL = range(5)
_LARGEST_READ = 1 << 18
# Longer than between two heartbeats, so that those need no padding.
_SECONDS_UNTIL_PADDING = 2.0


class Rejection(ConnectionError):
    """The other end does not belong to this job."""


class WrongSecret(Rejection):
    """It belongs to a job with another secret."""


class Corrupted(ProtocolError, CommError):
    """Bytes were altered, replayed or injected on the link that the message names."""


class _Config(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("socket", ctypes.c_int32),
        ("is_server", ctypes.c_int32),
        ("key", ctypes.c_char_p),
        ("label", ctypes.c_char_p),
        ("allow_clear", ctypes.c_int32),
        ("reserved", ctypes.c_uint32),
    )


class Session:
    """Any thread may use it, and no call waits. Close it before its socket.

    `read` and `write` behave as those of a non-blocking descriptor do.
    """

    def __init__(self, connection: socket.socket, key: bytes, label: str, is_server: bool) -> None:
        self._link = _describe(connection)
        self._library = library.load()
        self._handle = ctypes.c_void_p()
        size, descriptor = ctypes.sizeof(_Config), connection.fileno()
        config = _Config(size, descriptor, is_server, key, label.encode(), False)
        library.check(
            self._library.commlib_tls_create(ctypes.byref(config), ctypes.byref(self._handle))
        )
        self._destroy = weakref.finalize(self, self._library.commlib_tls_destroy, self._handle)
        # At exit, a server's thread may still be using it.
        self._destroy.atexit = False  # type: ignore[misc]
        self._lock = threading.RLock()
        self._buffer = ctypes.create_string_buffer(0)
        self.may_have_input = True
        """Whether `read` may return bytes although the socket has none, having read ahead."""
        self.has_unsent = False
        """Whether bytes that `write` took are still waiting for `flush`."""
        self.pad_at = math.inf
        """When to call `pad`, by the monotonic clock."""

    @property
    def is_encrypted(self) -> bool:
        """After the handshake. Loopback is not."""
        return bool(self._call("is_encrypted"))

    @property
    def events(self) -> int:
        """During the handshake, the poll events that would let it advance."""
        return self._call("events")

    def handshake(self) -> bool:
        """Return whether the other end has proved the key."""
        return self._succeeded(self._call("handshake"))

    def read(self, size: int) -> bytes:
        size, received = min(size, _LARGEST_READ), ctypes.c_size_t()
        if len(self._buffer) < size:
            self._buffer = ctypes.create_string_buffer(size)
        result = self._call("receive", self._buffer, size, ctypes.byref(received))
        self.may_have_input = result != _PENDING
        if not self._succeeded(result):
            raise BlockingIOError
        return ctypes.string_at(self._buffer, received.value)

    def write(self, data: bytes, start: int) -> int:
        """Take some of `data` from `start` on, and return how much."""
        piece, taken = (
            library.Piece(library.address_of(data) + start, len(data) - start),
            ctypes.c_size_t(),
        )
        self._send("send", ctypes.byref(piece), 1, ctypes.byref(taken))
        self.pad_at = time.monotonic() + _SECONDS_UNTIL_PADDING
        return taken.value

    def flush(self) -> None:
        self._send("flush")

    def pad(self) -> None:
        """Make the peer fail if the last bytes were cut. It would otherwise wait for the rest."""
        self.pad_at = math.inf
        self._send("pad")

    def close(self) -> None:
        with self._lock:
            self.has_unsent, self.pad_at = False, math.inf
            self._destroy()

    def _send(self, name: str, *arguments: object) -> None:
        self.has_unsent = False
        has_succeeded = self._succeeded(self._call(name, *arguments))
        self.has_unsent = bool(self._call("events") & select.POLLOUT)
        if not has_succeeded:
            raise BlockingIOError

    def _call(self, name: str, *arguments: object) -> int:
        with self._lock:
            if not self._destroy.alive:
                raise ConnectionError("the connection was closed")
            ctypes.set_errno(0)
            result: int = getattr(self._library, f"commlib_tls_{name}")(self._handle, *arguments)
            return result

    def _succeeded(self, result: int) -> bool:
        if result in (_OK, _PENDING):
            return result == _OK
        if result == _ENDED:
            code = ctypes.get_errno()
            raise (
                OSError(code, os.strerror(code))
                if code
                else ConnectionError("the connection was closed")
            )
        if result == _WRONG_KEY:
            raise WrongSecret("wrong secret")
        if result == _WRONG_LABEL:
            raise Rejection("another program")
        raise Corrupted(f"bytes were altered, replayed or injected on {self._link}")


def _describe(connection: socket.socket) -> str:
    here, there = Endpoint(*connection.getsockname()[:2]), Endpoint(*connection.getpeername()[:2])
    return f"the link between {socket.gethostname()} ({here}) and {there}"
