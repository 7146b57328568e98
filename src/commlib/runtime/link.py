"""Messages between the launcher and a host's agent, over the standard streams of ssh."""

import enum
import json
import math
import os
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

GREETING = b"\ncommlib agent, protocol "
"""The agent's first bytes, with PROTOCOL. What a login script printed before them is skipped."""
PROTOCOL = b"0002"
WINDOW = 1 << 20
"""Bytes of output, or of input, that may be on their way. So a stalled reader stalls no message."""

_HEADER = struct.Struct("!BII")
_CHUNK = 1 << 18
_LONGEST_BEAT = 1.0
_CLOCK_SAMPLES = 64


class Say(enum.IntEnum):
    # Both ways.
    BEAT = 1  # I am alive, and this is my clock.
    TAKEN = 2  # So many bytes of your OUTPUT or INPUT have been passed on.
    # From the launcher.
    PREPARE = 3  # Find your way to the hub.
    CALL = 4  # A piece of the function that the ranks will call.
    START = 5  # Start these ranks.
    INPUT = 6  # For rank 0's stdin. Nothing means its end.
    SIGNAL = 7  # Send this to the ranks.
    FINISH = 8  # Kill what is left, and say DONE.
    # From the agent.
    READY = 9  # The answer to PREPARE.
    FAILED = 10  # I cannot start the ranks.
    STARTED = 11  # These are their process ids.
    OUTPUT = 12  # From a rank's stdout or stderr. Nothing means its end.
    REPLY = 13  # A piece of what a rank's function returned.
    EXIT = 14  # A rank has ended.
    IDLE = 15  # Neither a rank is left, nor anything that one started.
    DONE = 16  # The answer to FINISH, with the ranks' flight records.
    # From the launcher of an elastic job.
    REBIND = 17  # The host has more slots now, so the ranks get fewer cores.


class Message(NamedTuple):
    kind: Say
    fields: Any
    payload: bytes


class Link:
    """Never blocks on its descriptors. One thread runs it; any may `send` and `send_file`."""

    def __init__(self, reader: int, writer: int, patience: float, *, greeted: bool) -> None:
        os.set_blocking(reader, False)
        os.set_blocking(writer, False)
        self.patience = patience
        """How long the other end may be silent."""
        self.greeted = greeted
        self.heard_at = time.monotonic()
        self.silence = 0.0
        """As of the last `step`, so that time spent busy or suspended here does not count."""
        self.ended = False
        self._reader, self._writer = reader, writer
        self._received = bytearray()
        self._unsent = memoryview(b"")
        self._queue: deque[Iterator[bytes]] = deque()
        self._beat_at = -math.inf
        self._lags: deque[float] = deque(maxlen=_CLOCK_SAMPLES)
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)

    @property
    def beat(self) -> float:
        return min(_LONGEST_BEAT, self.patience / 4)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent or self._queue)

    def our_time(self, theirs: float) -> float:
        """Convert a reading of the other host's monotonic clock."""
        # The quickest recent beat shows the clocks' difference best, and clocks drift.
        return theirs + min(self._lags, default=0.0)

    def write(self, data: bytes) -> None:
        """Send bytes that are no message."""
        self._enqueue(iter([data]))

    def send(self, kind: Say, payload: bytes = b"", /, **fields: object) -> None:
        self.write(_frame(kind, fields, payload))

    def send_file(self, kind: Say, file: int, /, **fields: object) -> None:
        """Send an open file as several messages, reading each when its turn comes."""
        offsets = range(0, os.fstat(file).st_size, _CHUNK)
        self._enqueue(_frame(kind, fields, os.pread(file, _CHUNK, at)) for at in offsets)

    def step(self, watched: Mapping[int, int], seconds: float = math.inf) -> set[int]:
        """Wait a beat at most, move bytes, and return the `watched` descriptors that are ready."""
        if self.greeted and not self.has_unsent and time.monotonic() - self._beat_at >= self.beat:
            self._beat_at = time.monotonic()
            self.send(Say.BEAT, time=self._beat_at)
        poller = select.poll()
        wanted = {**watched, self._reader: select.POLLIN, self._bell.fileno(): select.POLLIN}
        if self.has_unsent:
            wanted[self._writer] = select.POLLOUT
        for descriptor, events in wanted.items():
            poller.register(descriptor, events)
        ready = {descriptor for descriptor, _ in poller.poll(min(seconds, self.beat / 2) * 1000)}
        if self._bell.fileno() in ready:
            self._bell.recv(4096)
        self._flush()
        now = time.monotonic()
        self._read()
        self.silence = max(0.0, now - self.heard_at)
        return ready & watched.keys()

    def messages(self) -> Iterator[Message]:
        """Yield what has come. A ValueError means that the other end speaks another language."""
        while (self.greeted or self._find_greeting()) and len(self._received) >= _HEADER.size:
            number, text_size, payload_size = _HEADER.unpack_from(self._received)
            kind, middle = Say(number), _HEADER.size + text_size
            if len(self._received) < middle + payload_size:
                return
            fields = json.loads(self._received[_HEADER.size : middle])
            payload = bytes(self._received[middle : middle + payload_size])
            del self._received[: middle + payload_size]
            if kind is Say.BEAT:
                self._lags.append(self.heard_at - fields["time"])
            yield Message(kind, fields, payload)

    def wake(self) -> None:
        with suppress(OSError):  # Either the bell is ringing already, or the link is closed.
            self._ringer.send(b"!", socket.MSG_NOSIGNAL)

    def close(self) -> None:
        """The descriptors stay open, since they are the caller's."""
        self._bell.close()
        self._ringer.close()

    def _enqueue(self, frames: Iterator[bytes]) -> None:
        self._queue.append(frames)
        self.wake()

    def _flush(self) -> None:
        try:
            while self.has_unsent:
                if self._unsent:
                    self._unsent = self._unsent[os.write(self._writer, self._unsent) :]
                elif (frame := next(self._queue[0], None)) is not None:
                    self._unsent = memoryview(frame)
                else:
                    self._queue.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:
            # The other end may have said why it left, and that is still to be read.
            self._unsent = memoryview(b"")
            self._queue.clear()

    def _read(self) -> None:
        try:
            data = os.read(self._reader, _CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._received += data
        self.heard_at = time.monotonic()
        self.ended = not data

    def _find_greeting(self) -> bool:
        _, greeting, rest = self._received.partition(GREETING)
        if not greeting or len(rest) < len(PROTOCOL):
            del self._received[: -len(GREETING + PROTOCOL)]
            return False
        if not rest.startswith(PROTOCOL):
            raise ValueError("it has another build of this version of commlib")
        self._received, self.greeted = rest[len(PROTOCOL) :], True
        return True


def to_wire(text: str) -> str:
    """Keep the very bytes of an argument or a variable, whatever the two hosts' locales."""
    return os.fsencode(text).decode("latin-1")


def from_wire(text: str) -> str:
    return os.fsdecode(text.encode("latin-1"))


def _frame(kind: Say, fields: Mapping[str, object], payload: bytes) -> bytes:
    text = json.dumps(fields).encode()
    return _HEADER.pack(kind, len(text), len(payload)) + text + payload
