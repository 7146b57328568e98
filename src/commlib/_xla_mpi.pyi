"""The MPI functions that XLA's CPU collectives call, on top of commlib."""

from collections.abc import Sequence
from typing import Literal

from commlib._core import Communicator

UNSUPPORTED_FUNCTION: int
"""The address of a function that fails with an error, for all that are not implemented."""

def symbols() -> list[tuple[str, int, int]]:
    """Return the name, value and size of each variable that MPItrampoline needs filled."""

def attach(comm: Communicator, timeout: float, /) -> None:
    """Carry XLA's collectives on `comm` and its sub-groups. It is kept alive from now on."""

def declare(ranks: Sequence[int], first_device: int, /) -> None:
    """Give the ranks of the next communicator that XLA asks for."""

def fail(reason: str, /) -> None:
    """End the pending and later collectives of all ranks with an error."""

def failure() -> tuple[Literal["mismatch", "peer_lost", "other"], list[int]] | None:
    """Return the kind of the first failure, and the ranks that it blames."""

def close() -> None:
    """Close the sub-groups."""
