"""What the driver and a Spark task say to each other, once both have proved the secret."""

import pickle
from typing import Any, NamedTuple

from commlib.runtime.old_channel import Channel, Frame, Kind

_PIECE = 1 << 20


class Start(NamedTuple):
    """To a task: end any process that you have, and run `call` in a new one."""

    worker: int
    env: dict[str, str]
    call: bytes


class Stop(NamedTuple):
    """To a task: end your process. After the `last`, return to Spark."""

    last: bool


class Noted(NamedTuple):
    """To a task: its Report has been dealt with."""


class Hello(NamedTuple):
    number: int
    host: str


class Output(NamedTuple):
    worker: int
    which: int
    """0 for stdout, and 1 for stderr."""
    data: bytes


class Report(NamedTuple):
    """Something for the driver to deal with, while the process waits."""

    value: Any


class Reply(NamedTuple):
    worker: int
    data: bytes


class Ended(NamedTuple):
    worker: int
    pid: int
    code: int
    """The exit status, or the negated number of a signal."""


def send(channel: Channel, message: object) -> None:
    """In pieces, because a model may be larger than a frame."""
    data = pickle.dumps(message)
    for start in range(0, len(data), _PIECE):
        is_last = start + _PIECE >= len(data)
        channel.send(Kind.PARTS if is_last else Kind.PART, data[start : start + _PIECE])


class Inbox:
    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def take(self, frame: Frame) -> Any:
        """Return the message that this frame completes, or None."""
        self._pieces.append(frame.payload)
        if frame.kind is not Kind.PARTS:
            return None
        pieces, self._pieces = self._pieces, []
        return pickle.loads(b"".join(pieces))
