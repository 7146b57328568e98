"""The messages that Spark adds to the runtime's protocol."""

from commlib._rpc import Message


class TaskStarted(Message):
    """A task's first message, after which it is an agent."""

    number: int
    hostname: str
    identity: str
    """Equal for tasks on one machine."""
    gpus: list[str]


class ReportPart(Message):
    """From a rank: a part of a pickled value for the driver, such as a checkpoint."""

    data: bytes


class ReportEnd(Message):
    """From a rank. The answer is `Handled`."""


class FunctionReturned(Message):
    """From a rank that has sent its result as `ReportPart`s. The answer is `Handled`."""

    task: int


class Handled(Message):
    """To a rank, which may now go on."""
