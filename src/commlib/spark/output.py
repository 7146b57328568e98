"""On the driver: the ranks' output, in whole lines that say whose they are."""

import time
from collections import defaultdict
from functools import partial
from typing import TextIO

from commlib.runtime.lines import Screen, Stream
from commlib.runtime.lost_output import LostOutput
from commlib.runtime.sinks import STREAM_NAMES, sink_for


class Display:
    def __init__(self, stdout: TextIO | None, stderr: TextIO | None) -> None:
        self.lost = LostOutput()
        self._sinks = sink_for(stdout), sink_for(stderr)
        self._screens: dict[object, Screen] = defaultdict(Screen)
        self._streams: dict[tuple[int, int], Stream] = {}

    def feed(self, rank: int, which: int, data: bytes) -> None:
        if (rank, which) not in self._streams:
            self._streams[rank, which] = Stream(b"[%d] " % rank, partial(self._write, which))
            self._screens[self._sinks[which].identity].streams.append(self._streams[rank, which])
        self._streams[rank, which].feed(data, time.monotonic())

    def show(self) -> None:
        for screen in self._screens.values():
            screen.show(time.monotonic())

    def close(self) -> None:
        for stream in self._streams.values():
            stream.ended = True
        self.show()

    def _write(self, which: int, data: bytes) -> None:
        with self.lost.writing_to(STREAM_NAMES[which]):
            self._sinks[which].write(data)
