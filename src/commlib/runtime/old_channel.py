"""Frames over a socket that never blocks."""

import enum
import json
import math
import select
import socket
import struct
from typing import Any, NamedTuple

from commlib.errors import CommError

MAX_FRAME_SIZE = 64 << 20

_HEADER = struct.Struct("!BI")
_LENGTH = struct.Struct("!I")
_READ_SIZE = 1 << 16


class Kind(enum.IntEnum):
    """What a frame says. PART and PARTS hold bytes; the others hold a JSON object."""

    # From a rank.
    HELLO = 1  # I am this rank of so many.
    PART = 2  # My part of an allgather.
    QUERY = 3  # Whom are we waiting for?
    GIVE_UP = 4  # My time is up.
    FAREWELL = 5  # My process is ending, for this reason.
    # From the hub.
    WELCOME = 6  # You are counted.
    START = 7  # Everyone has come.
    PARTS = 8  # The result of an allgather.
    MISSING = 9  # The answer to QUERY.
    FAILURE = 10  # The meeting is off.
    # On an elastic worker's line, from the worker.
    ENROL = 11  # I am the worker of this number.
    MEET = 12  # I wait for the next generation.
    JOINED = 13  # I have my communicator.
    REPORT = 14  # After a loss, these ranks are left.
    # From the driver.
    SEAT = 15  # These workers are the next generation.
    LEAVE = 16  # You are not among them.
    CHANGED = 17  # Meet again when you can.
    DEAD = 18  # I saw this worker's process end.
    PING = 19  # Are you there? The answer is the same.


class Frame(NamedTuple):
    kind: Kind
    payload: bytes

    @property
    def fields(self) -> Any:
        """A ValueError means that they are malformed."""
        try:
            fields = json.loads(
                self.payload, parse_int=_integer, parse_float=_finite, parse_constant=_finite
            )
        except RecursionError:
            raise ValueError("the fields are nested too deeply") from None
        if not isinstance(fields, dict):
            raise ValueError("the fields are not an object")
        return fields


def _finite(text: str) -> float:
    # Whoever reads a field may convert between int and float, which must not overflow.
    if not math.isfinite(number := float(text)):
        raise ValueError("a number is out of range")
    return number


def _integer(text: str) -> int:
    _finite(text)
    return int(text)


def pack_parts(parts: list[bytes]) -> bytes:
    """Join byte strings so that `unpack_parts` can tell them apart."""
    return b"".join(_LENGTH.pack(len(part)) + part for part in parts)


def unpack_parts(payload: bytes) -> list[bytes]:
    """Undo `pack_parts`."""
    parts, offset = [], 0
    while offset < len(payload):
        start = offset + _LENGTH.size
        offset = start + int.from_bytes(payload[offset:start])
        if offset > len(payload):
            raise CommError("the result of an allgather in init is cut short")
        parts.append(payload[start:offset])
    return parts


class Channel:
    """A buffered connection. Only reading reports its end, as an OSError."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._received = bytearray()
        self._unsent = bytearray()

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    @property
    def events(self) -> int:
        """The poll events that would let this channel advance."""
        return select.POLLIN | (select.POLLOUT if self._unsent else 0)

    def write(self, data: bytes) -> None:
        self._unsent += data
        self.flush()

    def send(self, kind: Kind, payload: bytes) -> None:
        self.write(_HEADER.pack(kind, len(payload)) + payload)

    def send_fields(self, kind: Kind, /, **fields: object) -> None:
        self.send(kind, json.dumps(fields).encode())

    def flush(self) -> None:
        """Send as much as the socket takes now."""
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            # The peer may have said why it left, and that is still to be read.
            self._unsent.clear()

    def read(self, size: int) -> bytes | None:
        """Return the next `size` bytes if they have come, and take none beyond them."""
        if not self._fill(size):
            return None
        data = bytes(self._received)
        self._received.clear()
        return data

    def receive(self) -> Frame | None:
        """Return the next frame if it has come."""
        if not self._fill(_HEADER.size):
            return None
        kind, size = _HEADER.unpack_from(self._received)
        if size > MAX_FRAME_SIZE or not min(Kind) <= kind <= max(Kind):
            raise ConnectionError("the peer sent a malformed frame")
        data = self.read(_HEADER.size + size)
        return None if data is None else Frame(Kind(kind), data[_HEADER.size :])

    def wait(self, seconds: float) -> None:
        """Sleep until there may be something to read, for at most `seconds`."""
        poller = select.poll()
        poller.register(self.socket, self.events)
        poller.poll(seconds * 1000)
        self.flush()

    def close(self) -> None:
        self.socket.close()

    def _fill(self, size: int) -> bool:
        while (wanted := size - len(self._received)) > 0:
            try:
                data = self.socket.recv(min(wanted, _READ_SIZE))
            except BlockingIOError:
                return False
            if not data:
                raise ConnectionError("the connection was closed")
            self._received += data
        return True
