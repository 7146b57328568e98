"""What can happen to an elastic job, as its driver hears of it."""

import queue
from collections.abc import Mapping
from typing import NamedTuple

from commlib.rendezvous.elastic_server import FromWorker
from commlib.runtime.events import Exit, OutputClosed, Signalled


class Offered(NamedTuple):
    hosts: Mapping[str, int]


class NotOffered(NamedTuple):
    """Discovery failed, so its last answer stands."""

    why: str


class Ended(NamedTuple):
    exit: Exit
    """Its rank is the worker's number."""
    printed: str | None = None
    """The exception that was seen on its stderr."""


class NotStarted(NamedTuple):
    worker: int
    message: str
    status: int


class Released(NamedTuple):
    worker: int


Event = Offered | NotOffered | Ended | NotStarted | Released | FromWorker | Signalled | OutputClosed
Events = queue.SimpleQueue[Event]
