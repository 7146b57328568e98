"""Carrying the launcher's stdin to a rank 0 on another host."""

import errno
import os
import select
import signal
import threading
from collections.abc import Callable

from commlib.runtime.link import WINDOW

_READ_SIZE = 1 << 16
_NAP = 0.05


class StdinForwarder:
    """Gives `send` each piece of the input, and then an empty one."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._taken = 0
        self._closed = False
        self._news = threading.Event()
        self._thread = threading.Thread(target=self._run, name="commlib-stdin", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def taken(self, size: int) -> None:
        self._taken += size
        self._news.set()

    def close(self) -> None:
        self._closed = True
        self._news.set()
        self._thread.join(1)  # Its read can block, if another process took the input first.

    def _run(self) -> None:
        # A launcher in the background then gets EIO from its terminal, and is not stopped.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        sent = 0
        while not self._closed:
            data = self._read() if sent - self._taken < WINDOW else self._nap()
            if data is not None:
                self._send(data)
                sent += len(data)
                if not data:
                    return

    def _read(self) -> bytes | None:
        try:
            return os.read(0, _READ_SIZE) if select.select([0], [], [], _NAP)[0] else None
        except OSError as error:
            later = error.errno == errno.EAGAIN or (error.errno == errno.EIO and os.isatty(0))
            return self._nap() if later else b""

    def _nap(self) -> bytes | None:
        self._news.wait(_NAP)
        self._news.clear()
        return None
