"""Running a negotiator's operations from compiled code, which must not wait for the GIL.

A negotiator with nothing to do grants its lease. The holder may then announce one operation in a
round of its own, and run it if every rank has announced the same. In any other case it passes that
round to `Negotiator.resume`. The other ranks cannot tell which of the two has run a round.
"""

from typing import Any, Protocol

from commlib.training.operation import Operation


class Lease(Protocol):
    def grant(self, unnamed: int, /) -> None:
        """Let the holder start rounds. It goes on counting the unnamed operations from here."""

    def revoke(self) -> int:
        """Let it start no more, and return its count. A round that it has started goes on."""

    def wait_until_unused(self, seconds: float, /) -> bool:
        """Return whether the holder has left the communicator within that time."""

    def operation(self) -> Operation[Any] | None:
        """Describe what the holder is running, with the same object for as long as that lasts."""
