"""A rank's process under Spark, and what it can ask of its task."""

import math
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import IO, Any, NamedTuple

from commlib._rpc import Message
from commlib._util.deadline import Deadline
from commlib.errors import CommError
from commlib.runtime import worker
from commlib.runtime.addresses import JoinToken, dial_driver
from commlib.runtime.protocol import split
from commlib.spark.protocol import FunctionReturned, Handled, ReportEnd, ReportPart

__all__ = ["get_available_devices"]


class TaskInfo(NamedTuple):
    """The first pickle on a rank's stdin. The batches of its partition follow, and then None."""

    token: JoinToken
    number: int
    gpus: list[str]


_info: TaskInfo | None = None
_input: IO[bytes]


def get_available_devices() -> list[str]:
    """Return the GPUs that Spark gave this rank's task, numbered as this process sees them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpus = [] if _info is None else _info.gpus
    return [str(visible.index(gpu)) if gpu in visible else gpu for gpu in gpus]


def partition() -> Iterator[Any]:
    """Yield the Arrow batches of the task's partition. One that is cut short raises."""
    with _input:
        while (batch := pickle.load(_input)) is not None:
            yield batch


def report(value: Any) -> None:
    """Send the driver a value, and wait until it has handled it."""
    _request([*map(ReportPart, split(pickle.dumps(value))), ReportEnd()])


def take_stdin() -> int:
    """Return stdin under a new descriptor, and leave an empty one for the user's code."""
    descriptor = os.dup(0)
    with open(os.devnull) as empty:
        os.dup2(empty.fileno(), 0)
    return descriptor


def main() -> None:
    global _info, _input
    _input = os.fdopen(take_stdin(), "rb")
    _info = pickle.load(_input)
    worker.main(_deliver_result)


def _deliver_result(reply: bytes) -> bool:
    """The agent would send it only after this process has exited, if its executor lives so long."""
    assert _info is not None
    try:
        _request([*map(ReportPart, split(reply)), FunctionReturned(_info.number)])
    except (CommError, OSError):
        return False  # Then the exit status decides, as for any worker.
    return True


def _request(messages: Iterable[Message]) -> None:
    assert _info is not None
    with closing(dial_driver(_info.token)) as channel:
        channel.send_each(messages)
        # A store may be slow. If the driver goes away, the agent kills this process.
        channel.expect(Handled, Deadline(math.inf))
