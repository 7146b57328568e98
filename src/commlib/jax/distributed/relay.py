"""Carries the connections to JAX's coordination service inside commlib's own.

The service has no authentication or encryption. So it listens only on a Unix socket in a private
folder of rank 0. Every other rank has such a socket too, whose bytes go to rank 0 as messages.
"""

import os
import selectors
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from commlib import _core
from commlib.communicator import Communicator
from commlib.communicator.privacy import PrivateCalls
from commlib.errors import CommError

_CHUNK = 1 << 18
_POLL_SECONDS = 0.01


class Relay:
    """One rank's end. It owns `comm`, whose receives must have no timeout.

    When a rank fails, the sockets stay open and silent. JAX would abort the process as soon as one
    closed, before the program could get the error that names the rank.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self.error: CommError | None = None
        """What has stopped it."""
        self._folder = tempfile.mkdtemp(prefix="commlib-jax-")
        # The path of a socket has at most 107 bytes, which a temporary folder's may exceed.
        self._path = f"/proc/self/fd/{os.open(self._folder, os.O_PATH)}/coordinator"
        # By the other rank and the connection's number, which is the tag of its messages.
        self._sockets: dict[tuple[int, int], socket.socket] = {}
        self._selector = selectors.EpollSelector()
        self._stop = os.eventfd(0)
        self._is_stopping = False
        self._selector.register(self._stop, selectors.EVENT_READ)
        if comm.rank:
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(self._path)
            self._listener.listen()
            self._selector.register(self._listener, selectors.EVENT_READ)
        loops = (self._send_loop, self._receive_loop) if comm.size > 1 else ()
        self._threads = [
            threading.Thread(target=self._run, args=[loop], name="commlib-jax-relay", daemon=True)
            for loop in loops
        ]
        for thread in self._threads:
            thread.start()

    @property
    def address(self) -> str:
        """Where the service listens on rank 0, and where each rank's client connects."""
        return f"unix:{self._path}"

    def close(self) -> None:
        self._is_stopping = True
        os.eventfd_write(self._stop, 1)
        self._comm.close()
        for thread in self._threads:
            thread.join(1)
        for connection in list(self._sockets.values()):
            connection.detach()  # It stays open for as long as JAX's client may run.
        shutil.rmtree(self._folder, ignore_errors=True)

    def _run(self, loop: Callable[[], None]) -> None:
        try:
            with PrivateCalls(self._comm):
                loop()
        except CommError as error:
            self.error = self.error or error

    def _send_loop(self) -> None:
        while not self._is_stopping:
            for key, _ in self._selector.select():
                if key.data is not None:
                    self._forward(*key.data)
                elif key.fd != self._stop:
                    self._add(0, len(self._sockets), self._listener.accept()[0])

    def _forward(self, peer: int, number: int) -> None:
        """Send what a socket has. No bytes mean that it has closed."""
        connection, data = self._sockets[peer, number], b""
        with suppress(ConnectionError):
            data = connection.recv(_CHUNK)
        self._comm.send(np.frombuffer(data, np.uint8), peer, number)
        if not data:
            self._selector.unregister(connection)

    def _receive_loop(self) -> None:
        while True:
            request = self._comm.irecv(None, 0 if self._comm.rank else _core.ANY, _core.ANY)
            data, peer, number = request.wait(), request.src or 0, request.tag or 0
            if (peer, number) not in self._sockets:
                self._add(peer, number, self._connect())
            with suppress(OSError):  # `_forward` reports a closed socket.
                if not data.size:
                    self._sockets[peer, number].shutdown(socket.SHUT_RDWR)
                else:
                    self._sockets[peer, number].sendall(data.data)

    def _connect(self) -> socket.socket:
        """Connect to the service, which rank 0 may not have started yet."""
        connection = socket.socket(socket.AF_UNIX)
        while connection.connect_ex(self._path) and not self._is_stopping:
            time.sleep(_POLL_SECONDS)
        return connection

    def _add(self, peer: int, number: int, connection: socket.socket) -> None:
        self._sockets[peer, number] = connection
        self._selector.register(connection, selectors.EVENT_READ, (peer, number))
