"""A relay between two hosts that changes the TLS records which pass it."""

import ctypes
import select
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

_HEADER = 5
_LONGEST = 2**14 + 256
_SECONDS = 30

Change = Callable[[bytes], tuple[bytes, bytes]]
"""Gives what passes in place of a record, and what is added after the next one."""

CHANGES: dict[str, Change] = {
    "altered": lambda r: (r[:-1] + bytes([r[-1] ^ 1]), b""),
    "replayed": lambda r: (r + r, b""),
    "reordered": lambda r: (b"", r),
    "dropped": lambda r: (b"", b""),
    "cut short": lambda r: (r[:-1], b""),
    "injected": lambda r: (r[:10] + b"!" + r[10:], b""),
    "lengthened": lambda r: (r[:3] + _LONGEST.to_bytes(2) + r[_HEADER:], b""),
}


def _socket_on(host) -> socket.socket:
    """A socket stays in the namespace that it was made in, and a thread can enter one alone."""

    def make():
        with open(f"/proc/{host.pid}/ns/net") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), "cannot enter the network namespace")
        return socket.socket()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(make).result(_SECONDS)


class Relay:
    """Joins two clusters of two hosts each, which have the same addresses.

    Ranks run on `hosts`: host0 of the first cluster and host1 of the second. Each finds the relay
    at the other's address.
    """

    def __init__(self, first, second) -> None:
        self.hosts = [first.hosts[0], second.hosts[1]]
        self._stand_ins = [second.hosts[0], first.hosts[1]]
        self._listeners: dict[socket.socket, int] = {}
        self._sockets: list[socket.socket] = []
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._change: Change | None = None
        self._wanted: Callable[[int, int], bool] = lambda *_: False
        self._times = 0
        self.changed = 0

    def start(self, ports: Iterable[int]) -> None:
        for port in ports:
            for target, stand_in in enumerate(self._stand_ins):
                listener = _socket_on(stand_in)
                listener.bind((stand_in.address, port))
                listener.listen()
                self._listeners[listener] = target
        self._acceptor = threading.Thread(target=self._accept)
        self._acceptor.start()

    def arm(self, change: Change, wanted: Callable[[int, int], bool], times: int = 1) -> None:
        """Change the core's next records for which `wanted(index in its stream, size)` holds."""
        with self._lock:
            self._change, self._wanted, self._times = change, wanted, self.changed + times

    def stop(self) -> None:
        self._stopping.set()
        self._acceptor.join(_SECONDS)
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join(_SECONDS)
        for each in [*self._sockets, *self._listeners]:
            each.close()

    def _accept(self) -> None:
        while not self._stopping.is_set():
            for listener in select.select(list(self._listeners), [], [], 0.05)[0]:
                near = listener.accept()[0]
                far = _socket_on(self._stand_ins[1 - self._listeners[listener]])
                self._sockets += [near, far]
                if far.connect_ex(listener.getsockname()):
                    near.close()
                    continue
                is_cores: list[bool] = []
                for source, sink in [(near, far), (far, near)]:
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    thread = threading.Thread(target=self._copy, args=(source, sink, is_cores))
                    self._threads.append(thread)
                    thread.start()

    def _copy(self, source: socket.socket, sink: socket.socket, is_cores: list[bool]) -> None:
        unread, delayed, index = b"", b"", 0
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if not is_cores:
                    is_cores.append(b"commlib core " in data)  # the label in its ClientHello
                if not is_cores[0]:
                    sink.sendall(data)
                    continue
                unread += data
                while len(unread) >= (size := _HEADER + int.from_bytes(unread[3:_HEADER])):
                    record, unread = unread[:size], unread[size:]
                    passed, later = self._tamper(index, record)
                    sink.sendall(passed + delayed)
                    delayed, index = later, index + 1
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def _tamper(self, index: int, record: bytes) -> tuple[bytes, bytes]:
        with self._lock:
            if self._change and self.changed < self._times and self._wanted(index, len(record)):
                self.changed += 1
                return self._change(record)
        return record, b""
