"""The thread that shows the workers' output.

It is a thread of its own so that a stalled reader, such as a pager, holds up only the output
and never the handling of signals and failures.
"""

import logging
import math
import queue
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from commlib._util.log import logger
from commlib.runtime.job import Job
from commlib.runtime.lines import Screen, Stream
from commlib.runtime.lost_output import LostOutput
from commlib.runtime.sinks import STREAM_NAMES, sink_for, write_all


class _Task(NamedTuple):
    run: Callable[[], object] = lambda: None
    after_showing: Callable[[], object] = lambda: None


class OutputRelay:
    """Any thread may call its methods, and only `finish` waits."""

    def __init__(self, job: Job, on_closed: Callable[[], None]) -> None:
        self.lost = LostOutput()
        self._job = job
        self._on_closed = on_closed
        self._sinks = sink_for(job.stdout or sys.stdout), sink_for(job.stderr or sys.stderr)
        self._without_reader: set[int] = set()
        self._screens: dict[object, Screen] = defaultdict(Screen)
        self._streams: dict[int, list[Stream]] = {}
        self._logs: dict[int, Sequence[BinaryIO]] = {}
        self._tasks: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._finished = False
        self._thread = threading.Thread(target=self._run, name="commlib-output", daemon=True)
        self._thread.start()

    def open(self, worker: int) -> None:
        """Expect a worker's output. An OSError means that its log files cannot be opened."""
        logs: list[BinaryIO] = []
        if self._job.output_folder is not None:
            folder = Path(self._job.output_folder, f"rank.{worker:0{len(str(self._job.n - 1))}}")
            folder.mkdir(parents=True, exist_ok=True)
            with ExitStack() as stack:
                logs += [
                    stack.enter_context((folder / name).open("wb", 0)) for name in STREAM_NAMES
                ]
                stack.pop_all()
        self._tasks.put(_Task(partial(self._open, worker, logs)))

    def feed(self, worker: int, stream: int, data: bytes, on_shown: Callable[[], object]) -> None:
        """Take a piece of a worker's stdout (0) or stderr (1). No data is that stream's end."""
        self._tasks.put(_Task(partial(self._feed, worker, stream, data), on_shown))

    def close(self, worker: int) -> None:
        """Show the rest of a worker's output."""
        self._tasks.put(_Task(partial(self._close, worker)))

    def warn(self, text: str) -> None:
        """Log a warning, after the output that has come so far and on a line of its own."""
        self._tasks.put(_Task(after_showing=partial(self._warn, text)))

    def finish(self, keep_waiting: Callable[[], bool]) -> None:
        """Show what is left, for as long as the reader takes and `keep_waiting` allows."""
        self._tasks.put(_Task(self._finish))
        self._thread.join(0.5)
        while self._thread.is_alive() and keep_waiting():
            self._thread.join(0.1)
        if self._thread.is_alive():
            self.lost.add("the launcher did not wait for its reader")

    def _run(self) -> None:
        due = math.inf
        while not self._finished:
            tasks = []
            with suppress(queue.Empty):
                seconds = None if due == math.inf else max(0.0, due - time.monotonic())
                tasks.append(self._tasks.get(timeout=seconds))
            tasks += [self._tasks.get() for _ in range(self._tasks.qsize())]
            for task in tasks:
                task.run()
            now = time.monotonic()
            due = min((screen.show(now) for screen in self._screens.values()), default=math.inf)
            for screen in self._screens.values():
                screen.streams = [each for each in screen.streams if each.held or not each.ended]
            for task in tasks:
                task.after_showing()
        for name, sink in zip(STREAM_NAMES, self._sinks, strict=True):
            with self.lost.writing_to(name):
                sink.finish()
        self._screens.clear()  # Their streams refer to this relay, and so would keep the job.

    def _open(self, worker: int, logs: Sequence[BinaryIO]) -> None:
        tag = b"[%d] " % worker if self._job.tag else b""
        self._logs[worker] = logs
        self._streams[worker] = [Stream(tag, partial(self._write, stream)) for stream in (0, 1)]
        for sink, stream in zip(self._sinks, self._streams[worker], strict=True):
            self._screens[sink.identity].streams.append(stream)

    def _feed(self, worker: int, stream: int, data: bytes) -> None:
        if worker not in self._streams:
            return  # Its host was given up while this was on its way.
        self._streams[worker][stream].feed(data, time.monotonic())
        self._streams[worker][stream].ended = not data
        if logs := self._logs[worker]:
            with self.lost.writing_to(logs[stream].name):
                write_all(logs[stream].fileno(), data)

    def _close(self, worker: int) -> None:
        for stream in self._streams.pop(worker, ()):
            stream.ended = True
        for log in self._logs.pop(worker, ()):
            with self.lost.writing_to(log.name):
                log.close()

    def _warn(self, text: str) -> None:
        if logger.isEnabledFor(logging.WARNING):
            self._screens[self._sinks[1].identity].interrupt()
            logger.warning("%s", text)

    def _finish(self) -> None:
        self._finished = True
        for worker in list(self._streams):
            self._close(worker)

    def _write(self, stream: int, data: bytes) -> None:
        if stream in self._without_reader:
            return
        with self.lost.writing_to(STREAM_NAMES[stream]):
            try:
                self._sinks[stream].write(data)
            except BrokenPipeError:
                self._without_reader.add(stream)
                self._on_closed()
