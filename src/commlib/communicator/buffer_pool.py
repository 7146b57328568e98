"""Short-lived buffers from `Communicator.empty`, whose memory is used again once they are freed.

Peers read and write such a buffer directly. But it takes up to a millisecond for each MiB to
allocate and map, which only repeated use pays back.
"""

import os
import threading
import time
import weakref
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlib import _core
from commlib.errors import CommError

SMALLEST = _core.thresholds()["mapped"]
"""Most calls stage a smaller tensor, wherever it is."""
REQUESTS_BEFORE_POOLING = 3
"""So many buffers of a size are left to the caller, so that a size which is rare costs nothing."""
_MOST_BLOCKS = 1024
_SECONDS_BETWEEN_TRIMS = 60.0
_UINT8 = _core.dtypes().index("uint8")


class _Block:
    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._memory = memory
        self._buffer: weakref.ref[NDArray[np.uint8]] | None = None
        self.is_stale = False  # idle at the last trim, and ever since

    @property
    def is_idle(self) -> bool:
        return self._buffer is None or self._buffer() is None

    def buffer(self, size: int) -> NDArray[np.uint8]:
        # NumPy makes a view refer to this array, and not to the block's, only because of the
        # memoryview between them. So this array lives as long as any view or tensor of it.
        array = np.frombuffer(self._memory.data[:size], np.uint8)
        self._buffer, self.is_stale = weakref.ref(array), False
        return array


class BufferPool:
    """Holds at most `limit` bytes, in use or idle. A full pool refuses, and evicts nothing.

    Evicting would allocate on every call of a loop whose buffers do not all fit.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._communicators: weakref.WeakSet[_core.Communicator] = weakref.WeakSet()
        self._blocks: dict[int, list[_Block]] = {}  # by their size
        self._requests: Counter[int] = Counter()
        self._next_trim = 0.0
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        """The bytes that it holds."""
        return sum(size * len(blocks) for size, blocks in list(self._blocks.items()))

    def attach(self, comm: _core.Communicator) -> None:
        """Serve a communicator that can use mapped memory. With none, the pool refuses."""
        self._communicators.add(comm)

    def detach(self, comm: _core.Communicator) -> None:
        """With the last, free the idle blocks, and each of the others when its buffer is freed."""
        self._communicators.discard(comm)
        if not self._communicators:
            self._blocks, self._requests = {}, Counter()

    def take(self, size: int) -> NDArray[np.uint8] | None:
        """Return `size` bytes with any contents, or None if the caller should allocate them."""
        # It never waits for the lock, which a forked child may find taken for good.
        if size < SMALLEST or not self._communicators or not self._lock.acquire(blocking=False):
            return None
        try:
            self._trim()
            rounded = _size_class(size)
            block = self._idle_block(rounded) or self._new_block(rounded)
            return None if block is None else block.buffer(size)
        finally:
            self._lock.release()

    def empty(self, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return a vector from the pool, or else from NumPy."""
        memory = self.take(count * dtype.itemsize)
        return np.empty(count, dtype) if memory is None else memory.view(dtype)

    def _idle_block(self, size: int) -> _Block | None:
        # Always the first, so that those which are not needed stay idle, and are freed.
        return next((b for b in self._blocks.get(size, ()) if b.is_idle), None)

    def _new_block(self, size: int) -> _Block | None:
        self._requests[size] += 1
        comm = next(iter(self._communicators), None)
        if (
            comm is None
            or self._requests[size] <= REQUESTS_BEFORE_POOLING
            or self.size + size > self._limit
            or sum(map(len, self._blocks.values())) >= _MOST_BLOCKS
        ):
            return None
        try:
            block = _Block(comm._empty([size], _UINT8))
        except (CommError, MemoryError, ValueError):
            self._requests[size] = 0
            return None
        self._blocks.setdefault(size, []).append(block)
        return block

    def _trim(self) -> None:
        """Free the blocks that have not been used since the last time."""
        if (now := time.monotonic()) < self._next_trim:
            return
        self._next_trim = now + _SECONDS_BETWEEN_TRIMS
        for size, blocks in list(self._blocks.items()):
            blocks[:] = [block for block in blocks if not block.is_stale]
            for block in blocks:
                block.is_stale = block.is_idle
            if not blocks:
                self._blocks.pop(size, None)
                del self._requests[size]


def _size_class(size: int) -> int:
    """Round up by less than an eighth, so that buffers of nearly one size share their blocks."""
    step = 1 << (size.bit_length() - 4)
    return -(-size // step) * step


pool = BufferPool(min(2 << 30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 16))
