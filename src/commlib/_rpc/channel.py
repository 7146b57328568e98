"""A connection that carries messages over a socket or a pair of pipes, and never blocks."""

from __future__ import annotations

import math
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

from .._util.deadline import Deadline
from .message import HEADER, Message, ProtocolError, decode, encode, encoded_size
from .tls import Session

_M = TypeVar("_M", bound=Message)

VERSION = 4
"""That of the handshake and of all messages."""

_READ_SIZE = 1 << 20
_GREETING = b"\ncommlib" + bytes([VERSION])
# In place of a descriptor, for input that TLS has read ahead. `poll` finds it ready at once.
_READ_AHEAD = -1


class Channel:
    """Buffers in both directions. Any thread may send, and one thread receives.

    Only receiving reports the connection's end, as an OSError. The channel owns its descriptors.
    """

    def __init__(
        self,
        connection: socket.socket | tuple[int, int],
        key: bytes = b"",
        session: Session | None = None,
    ) -> None:
        """`connection` is a socket, or the descriptors of a pipe to read and of one to write.

        A handshake also passes the key that both ends have proved, and what encrypts the socket.
        """
        if isinstance(connection, socket.socket):
            self._socket: socket.socket | None = connection
            self.reader = self.writer = connection.fileno()
            connection.setblocking(False)
        else:
            self._socket = None
            self.reader, self.writer = connection
            os.set_blocking(self.reader, False)
            os.set_blocking(self.writer, False)
        self.key = key
        self.closed = False
        self.error: Exception | None = None
        """Why a `Server` dropped this channel, unless it was asked to."""
        self.heard_at = time.monotonic()
        """When bytes last arrived."""
        self.awaits_greeting = False
        """Set it to skip all input up to the peer's `greet`, such as a login script's output."""
        self.on_backlog: Callable[[], None] = lambda: None
        """Called when a send leaves work for `flush`, to wake the channel's polling thread."""
        self._session = session
        self._received = bytearray()
        self._sending, self._sent = b"", 0
        self._queue: deque[Iterator[bytes]] = deque()
        self._lock = threading.RLock()

    @property
    def socket(self) -> socket.socket:
        assert self._socket is not None, "this channel is over pipes"
        return self._socket

    @property
    def has_unsent(self) -> bool:
        return bool(self._sending or self._queue or (self._session and self._session.has_unsent))

    @property
    def events(self) -> dict[int, int]:
        """For each descriptor, the poll events that would let this channel advance."""
        events = {self.reader: select.POLLIN}
        if self.has_unsent:
            events[self.writer] = events.get(self.writer, 0) | select.POLLOUT
        if self._session and self._session.may_have_input:
            events[_READ_AHEAD] = select.POLLIN
        return events

    @property
    def flush_at(self) -> float:
        """When to call `flush` if no event comes first, by the monotonic clock."""
        return self._session.pad_at if self._session and not self.has_unsent else math.inf

    def greet(self) -> None:
        """Mark where this side's messages start, for a peer that `awaits_greeting`."""
        self.write(_GREETING)

    def send(self, message: Message) -> None:
        self.write(encode(message))

    def send_each(self, messages: Iterable[Message]) -> None:
        """Send `messages` in order, taking each from the iterable when there is room for it."""
        self._enqueue(map(encode, messages))

    def write(self, data: bytes) -> None:
        """Send bytes as they are."""
        self._enqueue(iter([data]))

    def flush(self) -> None:
        """Send as much as the connection takes now."""
        with self._lock:
            if self._session and self.flush_at <= time.monotonic():
                with suppress(OSError):
                    self._session.pad()
            while self.has_unsent:
                if self._queue and not self._sending:
                    if (data := next(self._queue[0], None)) is None:
                        self._queue.popleft()
                    else:
                        self._sending, self._sent = data, 0
                    continue
                try:
                    self._write()
                except BlockingIOError:
                    return
                except OSError:
                    # The peer may have said why it left, and that is still to be read.
                    self._discard_unsent()

    def drain(self, deadline: Deadline) -> None:
        """Wait until everything is sent, the connection ends, or the deadline passes."""
        while self.has_unsent and not deadline.expired:
            poll({self.writer: select.POLLOUT}, deadline.poll_interval())
            self.flush()

    def read(self, size: int) -> bytes | None:
        """Return the next `size` bytes if they have come, and take none beyond them."""
        if not self._fill(size):
            return None
        data = bytes(self._received)
        self._received.clear()
        return data

    def receive(self) -> Message | None:
        """Return the next message if it has come."""
        if (self.awaits_greeting and not self._find_greeting()) or not self._fill(HEADER.size):
            return None
        data = self.read(encoded_size(self._received))
        return None if data is None else decode(data)

    def expect(self, kind: type[_M], deadline: Deadline) -> _M:
        """Wait for the next message, which must be a `kind`. The deadline raises TimeoutError."""
        while (message := self.receive()) is None:
            if deadline.expired:
                raise TimeoutError(f"no answer within {deadline.timeout:g} s")
            self.wait(deadline.poll_interval())
        if not isinstance(message, kind):
            raise ProtocolError(f"expected {kind.__name__}, not {type(message).__name__}")
        return message

    def wait(self, seconds: float | None) -> None:
        """Sleep until there may be something to receive, for at most `seconds` if given."""
        poll(self.events, seconds, self.flush_at)
        self.flush()

    def close(self) -> None:
        """Discard what is unsent, and close the descriptors. A second call does nothing."""
        with self._lock:
            was_closed, self.closed = self.closed, True
            self._discard_unsent()
            if self._session is not None:
                self._session.close()
            if self._socket is not None:
                self._socket.close()
            elif not was_closed:
                for descriptor in {self.reader, self.writer}:
                    os.close(descriptor)

    def _enqueue(self, data: Iterator[bytes]) -> None:
        with self._lock:
            due = self.flush_at
            if not self.closed:
                self._queue.append(data)
                self.flush()
        if self.has_unsent or self.flush_at < due:
            self.on_backlog()

    def _write(self) -> None:
        rest = memoryview(self._sending)[self._sent :]
        if self._socket is None:
            self._sent += os.write(self.writer, rest)
        elif self._session is None:
            self._sent += self._socket.send(rest, socket.MSG_NOSIGNAL)
        elif rest:
            self._sent += self._session.write(self._sending, self._sent)
        else:
            self._session.flush()
        if self._sent == len(self._sending):
            self._sending, self._sent = b"", 0

    def _read(self, size: int) -> bytes:
        return self._session.read(size) if self._session else os.read(self.reader, size)

    def _discard_unsent(self) -> None:
        self._sending, self._sent = b"", 0
        self._queue.clear()

    def _fill(self, size: int) -> bool:
        while (wanted := size - len(self._received)) > 0:
            try:
                data = b"" if self.closed else self._read(min(wanted, _READ_SIZE))
            except BlockingIOError:
                return False
            if not data:
                raise ConnectionError("the connection was closed")
            self._received += data
            self.heard_at = time.monotonic()
        return True

    def _find_greeting(self) -> bool:
        # The last byte of the greeting is the protocol's version.
        while self._fill(len(_GREETING)):
            if self._received[:-1] == _GREETING[:-1]:
                if self.read(len(_GREETING)) != _GREETING:
                    raise ProtocolError("it has another version of commlib")
                self.awaits_greeting = False
                return True
            start = self._received.find(_GREETING[:1], 1)
            del self._received[: start if start > 0 else None]
        return False


def poll(events: dict[int, int], seconds: float | None, until: float = math.inf) -> set[int]:
    """Wait for any of the descriptors' events, and return the descriptors that are ready.

    The wait also ends after `seconds` if given, and when the monotonic clock reads `until`.
    """
    if until < math.inf:
        seconds = max(0.0, min(until - time.monotonic(), math.inf if seconds is None else seconds))
    poller = select.poll()
    for descriptor, mask in events.items():
        if descriptor != _READ_AHEAD:
            poller.register(descriptor, mask)
    if _READ_AHEAD in events:
        return {_READ_AHEAD, *(descriptor for descriptor, _ in poller.poll(0))}
    return {
        descriptor for descriptor, _ in poller.poll(None if seconds is None else seconds * 1000)
    }
