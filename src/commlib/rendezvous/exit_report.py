"""What a rank tells its launcher as it ends, so that causes can be told from consequences.

The order of exits does not show it: the peers of a failing rank learn of the failure while that
rank is still shutting down, and often exit first.
"""

import atexit
import functools
import os
import sys
from collections.abc import Sequence
from contextlib import closing, suppress

from commlib._rpc import Endpoint, Message, dial
from commlib._util.deadline import Deadline
from commlib.errors import CommError, MismatchError, PeerLostError

_SECONDS_TO_DELIVER = 2.0
_LONGEST_MESSAGE = 2000


class ExitReport(Message):
    rank: int
    exception: str | None
    """The type and message of the exception that ended it."""
    collective: bool
    """Whether that came from a CommError, which another rank may have caused."""
    lost: list[int]
    """The failed ranks that it names."""
    mismatch: bool = False
    """Whether it is a MismatchError, or was raised `from` one."""
    time: float = 0.0
    """When the launcher received it, by the launcher's monotonic clock."""

    @classmethod
    def of(cls, rank: int, error: BaseException | None) -> "ExitReport":
        chain = _chain(error)
        lost = [r for link in chain if isinstance(link, PeerLostError) for r in link.ranks]
        collective = any(isinstance(link, CommError) for link in chain)
        mismatch = any(isinstance(link, MismatchError) for link in _chain(error, implicit=False))
        words = None if error is None else _describe(error)
        return cls(rank, words, collective, lost, mismatch)

    def send(self, launcher: Endpoint | Sequence[Endpoint], key: bytes) -> None:
        """Deliver this if the launcher answers in time, and otherwise give up silently."""
        deadline = Deadline(_SECONDS_TO_DELIVER)

        def poll_interval() -> float:
            if deadline.expired:
                raise TimeoutError
            return deadline.poll_interval()

        with suppress(OSError, CommError), closing(dial(launcher, key, poll_interval)) as channel:
            channel.send(self)
            # The server closes the connection on receipt, so it has the report before the exit.
            while channel.receive() is None:
                channel.wait(poll_interval())


@functools.cache
def send_at_exit(rank: int, launcher: Endpoint, key: bytes) -> None:
    """Arrange for this process, but no fork of it, to send its report. Repeating it is harmless."""
    owner = os.getpid()

    def send() -> None:
        if os.getpid() == owner:
            # The interpreter leaves an uncaught exception here, whoever owns sys.excepthook.
            ExitReport.of(rank, getattr(sys, "last_value", None)).send(launcher, key)

    atexit.register(send)


def _chain(error: BaseException | None, *, implicit: bool = True) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and not any(error is link for link in chain):
        chain.append(error)
        error = error.__cause__ or (error.__context__ if implicit else None)
    return chain


def _describe(error: BaseException) -> str:
    try:
        message = str(error)[:_LONGEST_MESSAGE]
    except Exception:
        message = ""
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
