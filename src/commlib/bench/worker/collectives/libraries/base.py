"""The interface of the adapters."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ...protocol import ProgramSpec


class Library(ABC):
    """One rank's handle on a library."""

    #: The source of each operation, which is compiled into the timing loop so that no library
    #: pays for a wrapper. It may use `names`, and:
    #:
    #: x, y     the input and the output, or None; `xs` and `ys` are lists of their blocks
    #: result   a list, whose item is for a result that the library allocates
    #: partner  the other rank, for a message
    #: is_root  whether this is rank 0
    #: counts   the length of a block, once for each rank
    #: task     an object that holds the input, where the benchmark sends one
    #:
    #: Where the tensors are columns, `x_column` and `y_column` are their arrays, `dense_x` and
    #: `dense_y` are contiguous copies, and `packed_x` and `packed_y` the arguments for those.
    #:
    #: A message's tensor, and the list for "wait", are `{}`. "NAME/VARIANT" goes before "NAME".
    calls: Mapping[str, str]
    names: dict[str, Any]
    rank: int
    size: int
    local_rank: int
    takes_arrays: ClassVar[bool] = True

    @staticmethod
    @abstractmethod
    def load(spec: ProgramSpec) -> str:
        """Import the library without starting it, and return its name and version."""

    @abstractmethod
    def __init__(self, spec: ProgramSpec) -> None:
        """Find the other ranks."""

    def empty(self, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        return np.empty(count, dtype)

    def argument(self, tensor: Any, dtype: str) -> Any:
        """Return `tensor` in the form that the library takes fastest."""
        return tensor

    @abstractmethod
    def close(self) -> None: ...


def members(owner: object, names: str) -> dict[str, Any]:
    """Look up attributes once, and not in every call."""
    return {name: getattr(owner, name) for name in names.split()}
