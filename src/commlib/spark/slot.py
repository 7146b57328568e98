"""A Spark task's whole life: it calls the driver, and runs the ranks that it is told to.

It fails only if it cannot reach the driver. So a rank's failure never has Spark run it again.
"""

import select
import socket
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from pyspark import TaskContext

from commlib._util.deadline import Deadline
from commlib.errors import CommError
from commlib.runtime import addresses
from commlib.runtime.old_channel import Channel
from commlib.spark import messages
from commlib.spark.child import Child
from commlib.spark.messages import Ended, Hello, Noted, Output, Start, Stop

_NAP_MILLISECONDS = 50
_SECONDS_TO_FLUSH = 2.0


@dataclass(frozen=True)
class Slot:
    """Travels in the task's closure, which Spark neither logs nor shows, unlike its settings."""

    desk: addresses.JoinToken = field(repr=False)
    common: bytes = field(default=b"", repr=False)
    number: int | None = None
    """What the task calls itself, if not by its partition."""

    def serve(self, rows: Iterable[Any]) -> Iterator[Any]:
        """The function of `mapPartitions` and of `mapInArrow`."""
        host = socket.gethostname()
        try:
            line = addresses.reach_hub(self.desk)
        except CommError as error:
            raise CommError(f"a Spark task on {host} cannot start a rank: {error}") from None
        with closing(line), closing(_Keeper(line, self.common, rows)) as keeper:
            number = TaskContext.get().partitionId() if self.number is None else self.number
            messages.send(line, Hello(number, host))
            while keeper.step():
                pass
        return iter(())


class _Keeper:
    def __init__(self, line: Channel, common: bytes, rows: Iterable[Any]) -> None:
        self._line, self._common, self._rows = line, common, rows
        self._inbox = messages.Inbox()
        self._child: Child | None = None

    def step(self) -> bool:
        """Return whether the driver has further use for this task."""
        # A driver that is slow to read holds the rank's output up, and does not fill our memory.
        child = None if self._line.has_unsent else self._child
        poller = select.poll()
        poller.register(self._line.socket, self._line.events)
        if child is not None:
            child.watch(poller)
        poller.poll(_NAP_MILLISECONDS)
        self._line.flush()
        for message in list(child.news()) if child else ():
            messages.send(self._line, message)
            if isinstance(message, Ended):
                self._end_child()
        while True:
            try:
                frame = self._line.receive()
            except OSError:
                return False
            if frame is None:
                return True
            if not self._obey(self._inbox.take(frame)):
                return False

    def close(self) -> None:
        self._end_child()
        deadline = Deadline(_SECONDS_TO_FLUSH)
        while self._line.has_unsent and not deadline.expired:
            self._line.wait(deadline.poll_interval())

    def _obey(self, message: object) -> bool:
        if isinstance(message, Stop) and message.last:
            return False
        if isinstance(message, Start | Stop):
            self._end_child()
        if isinstance(message, Start):
            context = TaskContext.get()
            gpu = context.resources().get("gpu")
            gpus = list(gpu.addresses) if gpu else []
            self._child = Child(message, self._common, gpus, context.cpus(), self._rows)
        elif isinstance(message, Noted) and self._child is not None:
            self._child.tell(message)
        return True

    def _end_child(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            with closing(child):
                for message in child.news():
                    if isinstance(message, Output):
                        messages.send(self._line, message)
