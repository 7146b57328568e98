"""The exceptions that commlib raises when communication fails."""

# A benchmark's workers load this module on Python 3.9.
from __future__ import annotations

from collections.abc import Iterable


class CommError(RuntimeError):
    """Communication failed. The base of commlib's exceptions."""

    reason: str = ""
    """What happened on other ranks, such as "rank 3 died or was cut off", or else empty."""
    index: int | None = None
    """From `wait_any` or `wait_all`, the index of the request that failed."""


class MismatchError(CommError):
    """The ranks disagree on a call. No data moved, and the communicator still works."""


class CancelledError(CommError):
    """`Request.cancel` withdrew the receive. It took no message, and nothing is broken."""


class _BlamingError(CommError):
    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: list[int] = sorted(ranks)


class PeerLostError(_BlamingError):
    """The ranks in `ranks` died, exited or closed the communicator while they were needed."""

    exited: bool = False
    """Whether all of `ranks` exited or closed the communicator normally."""


class ExcludedError(PeerLostError):
    """This rank is out: it was given up, or is on the minority side of a partition."""


class DivergenceError(_BlamingError):
    """The ranks' weights differ, although the optimizer should keep them equal.

    `tensor` is the name of one that differs, and `ranks` are those of the job that do not have its
    most common value. Every rank raises it, and the job still works.
    """

    def __init__(self, message: str, ranks: Iterable[int] = (), tensor: str = "") -> None:
        super().__init__(message, ranks)
        self.tensor = tensor


class CommTimeoutError(_BlamingError):
    """The ranks in `ranks` did not arrive in time."""


class StillPendingError(CommTimeoutError):
    """A wait for a request ran out of time. The request goes on, and nothing is broken."""
