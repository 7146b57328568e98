"""What can happen to a job, as its supervisor hears of it."""

import queue
from typing import NamedTuple

HOST_TROUBLE = 255
"""The status of a job that could not reach a host, or lost one; as ssh has it."""


class Exit(NamedTuple):
    rank: int
    pid: int
    code: int
    """The exit status, or the negated number of the signal that killed it."""
    time: float
    """By the launcher's monotonic clock, wherever the rank ran."""
    lost: str | None = None
    """Why the rank's fate is unknown, if it is. `time` is then when its host fell silent."""


class Signalled(NamedTuple):
    number: int
    time: float


class OutputClosed:
    """The reader of the launcher's output has gone."""


class HostReady(NamedTuple):
    host: str


class HostFailed(NamedTuple):
    """A host could not start its ranks."""

    message: str
    status: int = HOST_TROUBLE


Event = Exit | Signalled | OutputClosed | HostReady | HostFailed
Events = queue.SimpleQueue[Event]
"""Unlike other queues, this one may be fed from a signal handler."""
