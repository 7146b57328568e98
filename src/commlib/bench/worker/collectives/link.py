"""One direction of the link between two ranks. The sender alone decides how long it is timed."""

import statistics
import time

import numpy as np

from .devices import Arrays
from .libraries.base import Library
from .values import Values

# Messages start at this size and double, so that a slow link takes no longer than a fast one.
_FIRST_BYTES = 32 << 10
_LEAST_PASSES = 3
_END = -1


class LinkTimer:
    """In a pass the sender announces a length, sends that much, and waits for a receipt."""

    def __init__(self, library: Library, device: Arrays, partner: int, size: int) -> None:
        self._send, self._recv = library.names["send"], library.names["recv"]
        self._device, self._rank, self._partner = device, library.rank, partner
        self._values = Values("int32", 1)
        self._data = device.place(np.zeros(max(1, size // 4), np.int32))
        self._length = np.zeros(1, np.int64)

    def send(self, seconds: float) -> dict[str, float]:
        """Return half the shortest round trip, and the bytes a second of the median message."""
        self._values.fill(self._data.host, (self._rank, 0), 0)
        self._device.upload(self._data)
        self._pass(0)  # Waits for the partner, and opens the connection.
        latency = min(self._passes(0, seconds / 4)) / 2
        most = len(self._data.host)
        length = min(most, _FIRST_BYTES // 4)
        # A link with a long delay needs long messages, however long they take.
        while self._pass(length) < max(seconds / 2, 20 * latency) and length < most:
            length = min(most, 2 * length)
        taken = statistics.median(self._passes(length, seconds * 3 / 4))
        self._length[0] = _END
        self._send(self._length, self._partner)
        return {"latency": latency, "bandwidth": 4 * length / taken}

    def receive(self) -> int:
        """Return how many elements of the last message were wrong."""
        length = 0
        while self._recv(self._length, self._partner)[0] != _END:
            if length := int(self._length[0]):
                self._recv(self._data.tensor[:length], self._partner)
                self._device.synchronize()
            self._send(self._length, self._partner)
        self._device.download(self._data.tensor, self._data.host)
        sent = np.empty_like(self._data.host)
        self._values.fill(sent, (self._partner, 0), 0)
        return int(np.count_nonzero(self._data.host[:length] != sent[:length]))

    def _passes(self, length: int, seconds: float) -> list[float]:
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(times) < _LEAST_PASSES or time.perf_counter() < deadline:
            times.append(self._pass(length))
        return times

    def _pass(self, length: int) -> float:
        self._length[0] = length
        start = time.perf_counter()
        self._send(self._length, self._partner)
        if length:
            self._send(self._data.tensor[:length], self._partner)
        self._recv(self._length, self._partner)
        return time.perf_counter() - start
