"""The interface of an external back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Flat = Any
"""A contiguous array or tensor of one dimension."""
Poll = Callable[[], bool]
"""Says whether a transfer has finished, or raises if it has failed. It keeps its buffers alive."""
Allgather = Callable[[bytes], list[bytes]]
"""An allgather, for a back end's own start-up."""


@dataclass(frozen=True)
class BackendConfig:
    """The settings from `init` that back ends need. Derived communicators inherit them."""

    backend: str = "auto"
    address: str = "127.0.0.1"
    timeout: float = 1800.0
    encrypts: bool = True


class Backend(Protocol):
    """One library's communicator. All but `allreduce` move bytes."""

    def allreduce(self, data: Flat, op: str) -> Poll:
        """In place. `op` is sum, min or max."""

    def broadcast(self, data: Flat, root: int) -> Poll: ...

    def allgather(self, source: Flat, target: Flat) -> Poll:
        """Every rank gives as many bytes."""

    def alltoall(
        self, source: Flat, sent: Sequence[int], target: Flat, received: Sequence[int]
    ) -> Poll: ...

    def close(self, abandoned: Poll | None) -> None:
        """Release the library's communicator, perhaps with an unfinished transfer, `abandoned`."""


def supports_reduction(dtype: str, op: str, has_halves: bool) -> bool:
    """Return whether the libraries reduce as commlib promises to.

    They differ on NaN in a minimum, on the overflow of narrow integers, and on bool.
    """
    if dtype in ("int32", "int64"):
        return op in ("sum", "min", "max")
    floats = ("float32", "float64", "float16", "bfloat16") if has_halves else ("float32", "float64")
    return dtype in floats and op in ("sum", "mean")
