"""Where Spark's tasks call the driver, which has no way to call them."""

import math
import os
import queue
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from commlib._util.deadline import Deadline
from commlib.launch import RankError
from commlib.rendezvous.secret import new_secret
from commlib.runtime import addresses
from commlib.runtime.events import HOST_TROUBLE, Exit
from commlib.runtime.execution import listen
from commlib.runtime.failures import failure_of
from commlib.runtime.job import settings_of
from commlib.runtime.old_channel import Channel, Frame
from commlib.runtime.old_server import Server
from commlib.runtime.tracebacks import TracebackScanner
from commlib.spark import messages
from commlib.spark.messages import Ended, Hello, Output, Stop
from commlib.spark.options import RunOptions
from commlib.spark.output import Display

_NAP = 0.05
_SECONDS_TO_LEAVE = 10.0


@dataclass(eq=False)
class Task:
    channel: Channel
    number: int = -1
    host: str = ""
    inbox: messages.Inbox = field(default_factory=messages.Inbox)
    spotter: TracebackScanner = field(default_factory=TracebackScanner)


class Gone(NamedTuple):
    """The task's connection has ended."""


def failure(task: Task, rank: int, end: Ended | Gone) -> RankError:
    """Describe the end of a process that left no word of its own."""
    if isinstance(end, Gone):
        exit = Exit(rank, 0, HOST_TROUBLE, 0, "its Spark task was killed, or lost its executor")
    else:
        exit = Exit(rank, end.pid, end.code, 0)
    if found := failure_of(exit, task.host, None, task.spotter.exception(), math.inf):
        return RankError(found.description, rank, found.status)
    return RankError(f"rank {rank} on {task.host} exited before its function returned", rank, 0)


class Desk:
    """`rank_of` gives the number that tags a worker's output."""

    def __init__(self, options: RunOptions, rank_of: Callable[[int], int] = int) -> None:
        self.tasks: list[Task] = []
        """Those that are there, as of the last `next`."""
        self._rank_of = rank_of
        self._display = Display(options.stdout, options.stderr)
        self.lost_output = self._display.lost
        self._callers: dict[Channel, Task] = {}
        self._events: queue.SimpleQueue[tuple[Task, object]] = queue.SimpleQueue()

        settings, secret = settings_of(options.env), new_secret()
        listener, endpoints = listen(settings, remote=not options.is_local, local=True)
        self.address = addresses.JoinToken(endpoints, secret, settings.interface, settings.ports)
        self._server = Server(listener, os.fsencode(secret), self._on_frame, self._on_close)
        self._server.accepting = True
        self._server.start()

    def send(self, task: Task, message: object) -> None:
        """From any thread."""
        self._server.call(lambda: messages.send(task.channel, message))

    def next(self, seconds: float = _NAP) -> tuple[Task, object] | None:
        """Show output, and return a task's next message if one comes in time."""
        event = None
        with suppress(queue.Empty):
            task, message = event = self._events.get(timeout=seconds)
            if isinstance(message, Hello):
                task.number, task.host = message
                self.tasks.append(task)
            elif isinstance(message, Gone) and task in self.tasks:
                self.tasks.remove(task)
            elif isinstance(message, Output):
                self._display.feed(self._rank_of(message.worker), message.which, message.data)
                if message.which:
                    task.spotter.feed(message.data)
        self._display.show()
        return event

    def close(self) -> None:
        """Return when the tasks have killed their ranks, unless they do not answer."""
        try:
            for task in self.tasks:
                self.send(task, Stop(last=True))
            deadline = Deadline(_SECONDS_TO_LEAVE)
            while self.tasks and not deadline.expired:
                if (event := self.next()) and isinstance(event[1], Hello):
                    self.send(event[0], Stop(last=True))
        finally:
            self._server.close()
            while self.next(0):  # Output that has come, and that a slow stream has kept waiting.
                pass
            self._display.close()

    def _on_frame(self, channel: Channel, frame: Frame) -> None:
        if channel not in self._callers:
            self._callers[channel] = Task(channel)
        task = self._callers[channel]
        if (message := task.inbox.take(frame)) is not None:
            self._events.put((task, message))

    def _on_close(self, channel: Channel) -> None:
        if task := self._callers.pop(channel, None):
            self._events.put((task, Gone()))
