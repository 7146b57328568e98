"""What can happen to a job. Providers report these to the driver, from any thread."""

from dataclasses import field
from typing import Any, NamedTuple

from commlib._rpc import Message
from commlib.rendezvous.elastic_server import FromWorker
from commlib.runtime.addresses import HostInfo

HOST_FAILURE = 255
"""The status of a job that could not reach a host, or lost one. It is also ssh's."""


class HostsFound(NamedTuple):
    slots: dict[str, int]


class DiscoveryFailed(NamedTuple):
    reason: str


class HostReady(NamedTuple):
    host: str
    info: HostInfo


class HostLost(NamedTuple):
    """The host cannot start workers, and nothing more will be heard of those that it has."""

    host: str
    reason: str
    silence: float = 0.0
    """For how many seconds it had been silent."""


class WorkerStarted(Message):
    """Optional. It puts a process id into the report of a worker that never exits."""

    worker: int
    pid: int


class StartFailed(Message):
    worker: int
    message: str
    status: int = HOST_FAILURE


class WorkerExited(Message):
    worker: int
    pid: int
    code: int
    """The exit status, or the negated number of the signal that killed it."""
    printed: str | None = None
    """The exception with which its stderr ends."""
    reply: bytes = field(default=b"", repr=False)
    """The pickled outcome of the job's function."""
    lost: str | None = None
    """Why its fate is unknown, if it is."""
    record: Any = field(default=None, repr=False)
    """Its flight record, if it has one."""


class WorkerReleased(Message):
    """Nothing is left of a worker that the driver stopped, so its slot is free."""

    worker: int


class Signalled(NamedTuple):
    number: int


class OutputClosed:
    """The reader of the job's output has gone."""


Event = (
    HostsFound
    | DiscoveryFailed
    | HostReady
    | HostLost
    | WorkerStarted
    | StartFailed
    | WorkerExited
    | WorkerReleased
    | FromWorker
    | Signalled
    | OutputClosed
)
