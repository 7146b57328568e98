"""The thread that carries the ranks' output.

It is a thread of its own so that a stalled reader, such as a pager, holds up only the output
and never the handling of signals and failures.
"""

import fcntl
import math
import os
import select
import socket
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import BinaryIO, NamedTuple

from commlib.runtime.lines import Screen, Stream
from commlib.runtime.lost_output import LostOutput
from commlib.runtime.sinks import STREAM_NAMES, sink_for, write_all
from commlib.runtime.tracebacks import TracebackScanner

_READ_SIZE = 1 << 16
_SECONDS_TO_CATCH_UP = 0.5


class _Chore(NamedTuple):
    do: Callable[[], None]
    on_shown: Callable[[], None]


class OutputRelay:
    """`copies` holds each rank's open files for its stdout and stderr, which this closes."""

    def __init__(
        self,
        n: int,
        tag: bool,
        copies: Mapping[int, Sequence[BinaryIO]],
        on_closed_output: Callable[[], None],
    ) -> None:
        self.spotters: dict[int, TracebackScanner] = {}
        self.lost = LostOutput()
        self.unread: set[int] = set()
        """Of stdout (0) and stderr (1), those whose reader has gone."""
        self._tag = tag
        self._copies: dict[int, Sequence[BinaryIO]] = {}
        self._on_closed_output = on_closed_output
        self._sinks = sink_for(sys.stdout), sink_for(sys.stderr)
        self._screens: dict[object, Screen] = defaultdict(Screen)
        self._streams: dict[tuple[int, int], Stream] = {}
        self._pipes: dict[int, tuple[int, int]] = {}
        self._poller = select.poll()
        self._chores: deque[_Chore] = deque()
        self._finishing = False
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="commlib-relay", daemon=True)
        for rank in range(n):
            self._add(rank, copies.get(rank, ()))

    def add(self, rank: int, copies: Sequence[BinaryIO]) -> None:
        """From any thread: make room for a rank that starts late. `retire` closes its copies."""
        self._ask(partial(self._add, rank, copies))

    def retire(self, rank: int) -> None:
        """From any thread: show the rest of a rank that has ended, and forget it."""
        self._ask(partial(self._retire, rank))

    def exception(self, rank: int) -> str | None:
        """From any thread: show what a rank has written, and return the exception that ends it."""
        shown = threading.Event()
        self._ask(partial(self._drain, rank), shown.set)
        return self.spotters[rank].exception() if shown.wait(_SECONDS_TO_CATCH_UP) else None

    def open_pipes(self, rank: int) -> tuple[int, int]:
        """From any thread: return a local rank's stdout and stderr, which the caller must close."""
        (out, stdout), (err, stderr) = os.pipe(), os.pipe()
        for which, reader in enumerate((out, err)):
            os.set_blocking(reader, False)
            self._ask(partial(self._watch, reader, rank, which))
        return stdout, stderr

    def feed(self, rank: int, which: int, data: bytes, on_shown: Callable[[], None]) -> None:
        """From any thread: take a remote rank's stdout (0) or stderr (1). No data is its end."""
        self._ask(partial(self._take, rank, which, data), on_shown)

    def start(self) -> None:
        self._thread.start()

    def finish(self, keep_waiting: Callable[[], bool]) -> None:
        """Show what the ranks, which have ended, left in their pipes."""
        if self._thread.ident is None:
            self.start()
        self._finishing = True
        self._ring()
        self._ringer.close()
        self._thread.join(0.5)
        while self._thread.is_alive() and keep_waiting():
            self._thread.join(0.1)
        if self._thread.is_alive():
            self.lost.add("the launcher did not wait for its reader")

    def _ask(self, do: Callable[[], None], on_shown: Callable[[], None] = lambda: None) -> None:
        self._chores.append(_Chore(do, on_shown))
        self._ring()

    def _ring(self) -> None:
        with suppress(OSError):  # Either the bell is ringing already, or the thread has ended.
            self._ringer.send(b"!", socket.MSG_NOSIGNAL)

    def _write(self, which: int, data: bytes) -> None:
        if which in self.unread:
            return
        with self.lost.writing_to(STREAM_NAMES[which]):
            try:
                self._sinks[which].write(data)
            except BrokenPipeError:
                self.unread.add(which)
                self._on_closed_output()

    def _run(self) -> None:
        self._poller.register(self._bell, select.POLLIN)
        while not self._finishing:
            wait = self._show() - time.monotonic()
            for reader, _ in self._poller.poll(None if wait == math.inf else max(0.0, wait) * 1000):
                if reader not in self._pipes:
                    self._bell.recv(4096)
                elif not self._read(reader, _READ_SIZE):
                    self._close(reader)
        self._show()
        self._drain(None, close=True)
        self._show()
        for stream in self._streams.values():
            stream.ended = True
        self._show()
        for rank in list(self._copies):
            self._close_copies(rank)
        for name, sink in zip(STREAM_NAMES, self._sinks, strict=True):
            with self.lost.writing_to(name):
                sink.finish()
        self._bell.close()

    def _show(self) -> float:
        chores = [self._chores.popleft() for _ in range(len(self._chores))]
        for chore in chores:
            chore.do()
        now = time.monotonic()
        due = min((screen.show(now) for screen in self._screens.values()), default=math.inf)
        for chore in chores:
            chore.on_shown()
        return due

    def _add(self, rank: int, copies: Sequence[BinaryIO]) -> None:
        self.spotters[rank], self._copies[rank] = TracebackScanner(), copies
        for which, sink in enumerate(self._sinks):
            stream = Stream(b"[%d] " % rank if self._tag else b"", partial(self._write, which))
            self._streams[rank, which] = stream
            self._screens[sink.identity].streams.append(stream)

    def _retire(self, rank: int) -> None:
        self._drain(rank, close=True)
        # Only earlier ones, since a screen has yet to see that these have ended.
        for screen in self._screens.values():
            screen.streams = [each for each in screen.streams if each.held or not each.ended]
        for which in range(len(self._sinks)):
            self._streams.pop((rank, which)).ended = True
        self._close_copies(rank)
        del self.spotters[rank]

    def _close_copies(self, rank: int) -> None:
        for copy in self._copies.pop(rank):
            with self.lost.writing_to(copy.name):
                copy.close()

    def _watch(self, reader: int, rank: int, which: int) -> None:
        self._pipes[reader] = rank, which
        self._poller.register(reader, select.POLLIN)

    def _close(self, reader: int) -> None:
        self._poller.unregister(reader)
        del self._pipes[reader]
        os.close(reader)

    def _drain(self, rank: int | None, *, close: bool = False) -> None:
        # One read empties a pipe. Waiting for its end could take for ever, if a daemon has it.
        for reader in [pipe for pipe, (owner, _) in self._pipes.items() if rank in (None, owner)]:
            if not self._read(reader, fcntl.fcntl(reader, fcntl.F_GETPIPE_SZ)) or close:
                self._close(reader)

    def _read(self, reader: int, size: int) -> bool:
        """Return False at the end of the stream."""
        try:
            data = os.read(reader, size)
        except BlockingIOError:
            return True
        self._take(*self._pipes[reader], data)
        return bool(data)

    def _take(self, rank: int, which: int, data: bytes) -> None:
        stream = self._streams[rank, which]
        stream.feed(data, time.monotonic())
        stream.ended = not data
        if which:
            self.spotters[rank].feed(data)
        if copies := self._copies[rank]:
            with self.lost.writing_to(copies[which].name):
                write_all(copies[which].fileno(), data)
