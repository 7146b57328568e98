"""The messages between the driver and a host's agent.

The agent also sends the events of its workers, from `WorkerStarted` to `WorkerReleased`.
"""

from collections.abc import Iterator
from dataclasses import field
from typing import IO, Literal

from commlib._rpc import Message
from commlib.runtime.addresses import HostInfo, JoinToken

WINDOW = 1 << 20
"""The most bytes of output, or of input, in flight. So a stalled reader delays no other message."""

_PART_SIZE = 1 << 18

Stdin = Literal["none", "inherited", "forwarded"]


class Heartbeat(Message):
    """In both directions."""


class Consumed(Message):
    """In both directions: so many bytes of `Output` or `Input` have been passed on."""

    size: int


class Prepare(Message):
    """To the agent: find a route to the driver. The answer is `Ready` or `Unusable`."""

    token: JoinToken
    heartbeat_timeout: float


class Ready(Message):
    info: HostInfo


class Unusable(Message):
    """From the agent: this host cannot run workers."""

    reason: str


class CallPart(Message):
    """To the agent: a part of the pickled function that the workers will call."""

    data: bytes


class StartWorker(Message):
    """To the agent. Text is sent as bytes, so the two hosts' locales do not matter."""

    worker: int
    slot: int
    slots: int
    command: list[bytes]
    bind: bool
    stdin: Stdin
    has_call: bool
    env: dict[bytes, bytes] = field(repr=False)
    """It holds the job's secret."""


class Input(Message):
    """To the agent, for the worker whose stdin is forwarded. No data means the end."""

    data: bytes


class Output(Message):
    """From the agent. No data means the end of that stream."""

    worker: int
    stream: int
    """0 for stdout, and 1 for stderr."""
    data: bytes


class ReplyPart(Message):
    """From the agent, before `WorkerExited`: a part of the function's pickled outcome."""

    worker: int
    data: bytes


class SendSignal(Message):
    """To the agent: signal these workers, and what they started. The answer is `SignalSent`."""

    workers: list[int]
    number: int


class SignalSent(Message):
    pass


class StopWorkers(Message):
    """To the agent: send this signal if there is one, and kill what is left after `grace`."""

    workers: list[int]
    number: int | None
    grace: float


def heartbeat_interval(timeout: float) -> float:
    return min(1.0, timeout / 4)


def split(data: bytes) -> Iterator[bytes]:
    """Cut a value of any size into parts that fit in a message."""
    return (data[start : start + _PART_SIZE] for start in range(0, len(data), _PART_SIZE))


def split_file(file: IO[bytes]) -> Iterator[bytes]:
    """As `split`, for a file's contents, which are never all in memory. It closes the file."""
    with file:
        file.seek(0)
        while part := file.read(_PART_SIZE):
            yield part
