"""Forwarding the launcher's stdin to a worker on another host."""

import errno
import os
import select
import signal
import threading
from collections.abc import Callable

from commlib.runtime.protocol import WINDOW

_READ_SIZE = 1 << 16
_POLL_INTERVAL = 0.05


class StdinForwarder:
    """The driver's end: a thread that gives `send` each piece of input, and then an empty one."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._consumed = 0
        self._closed = False
        self._wakeup = threading.Event()
        self._thread = threading.Thread(target=self._run, name="commlib-stdin", daemon=True)
        self._thread.start()

    def consumed(self, size: int) -> None:
        self._consumed += size
        self._wakeup.set()

    def close(self) -> None:
        self._closed = True
        self._wakeup.set()
        self._thread.join(1)  # Its read can block, if another process took the input first.

    def _run(self) -> None:
        # A launcher in the background then gets EIO from its terminal, and is not stopped.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        sent = 0
        while not self._closed:
            data = self._read() if sent - self._consumed < WINDOW else self._sleep()
            if data is not None:
                self._send(data)
                sent += len(data)
                if not data:
                    return

    def _read(self) -> bytes | None:
        try:
            is_ready = select.select([0], [], [], _POLL_INTERVAL)[0]
            return os.read(0, _READ_SIZE) if is_ready else None
        except OSError as error:
            later = error.errno == errno.EAGAIN or (error.errno == errno.EIO and os.isatty(0))
            return self._sleep() if later else b""

    def _sleep(self) -> bytes | None:
        self._wakeup.wait(_POLL_INTERVAL)
        self._wakeup.clear()
        return None


class StdinPipe:
    """The agent's end: buffers the input until the worker reads it."""

    def __init__(self) -> None:
        self._pipe: int | None = None
        self._unwritten = bytearray()
        self._ended = False

    @property
    def events(self) -> dict[int, int]:
        return {self._pipe: select.POLLOUT} if self._pipe is not None and self._unwritten else {}

    def open(self) -> int:
        """Return the worker's stdin, which the caller must close."""
        reader, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        return reader

    def write(self, data: bytes) -> None:
        """No data means the end of the input."""
        self._unwritten += data
        self._ended = not data

    def flush(self) -> int:
        """Write what the pipe takes now, and return how much that was."""
        size = 0
        try:
            if self._pipe is not None and self._unwritten:
                size = os.write(self._pipe, self._unwritten)
                del self._unwritten[:size]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            # Nothing more counts as consumed, so the launcher soon stops reading its stdin.
            self.close()
        if self._ended and not self._unwritten:
            self.close()
        return size

    def close(self) -> None:
        if self._pipe is not None:
            os.close(self._pipe)
            self._pipe = None
