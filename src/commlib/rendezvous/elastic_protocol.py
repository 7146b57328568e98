"""The messages between an elastic worker and the job's driver."""

from commlib._rpc import Message


class Register(Message):
    """A worker's first message."""

    worker: int


class Waiting(Message):
    """From a worker that waits for the next generation."""


class Joined(Message):
    """From a worker that has its communicator."""

    generation: int


class Shrank(Message):
    """From a worker: after a rank failure, these ranks of the generation are left."""

    generation: int
    ranks: list[int]
    shrinks: int
    """How many this generation has had, with this one."""
    going_on: bool


class Generation(Message):
    """To each of its workers: form a communicator with the others."""

    number: int
    workers: list[int]
    """In rank order."""
    survivors: int
    """The ranks below this were in the previous generation."""
    min_size: int
    resets_left: int | None


class Leave(Message):
    """To a worker that is no longer part of the job."""

    reason: str


class HostsChanged(Message):
    """To every worker: start a new generation when that is convenient."""


class WorkerDied(Message):
    """To every worker: the driver saw this one's process end."""

    worker: int


class Ping(Message):
    """To a worker, which sends it back if it is running."""
