"""The tensor operations that the engine needs. An adapter implements them for its devices."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlib import _core
from commlib.communicator.buffer_pool import pool
from commlib.communicator.dtypes import numpy_bfloat16

Tensor = Any
Shape = tuple[int, ...]

_DTYPES = frozenset(_core.dtypes())


class DeviceOps:
    """Operates on NumPy arrays in host memory. A subclass does for a framework's GPU tensors."""

    device = "cpu"  # or "cuda"
    is_mutable = True

    def describe(self, x: Tensor) -> tuple[str, Shape]:
        """Return NumPy's name for the dtype, and the shape as a plain tuple."""
        return _name(x.dtype), x.shape

    def copy(self, x: Tensor) -> Tensor:
        return x.copy()

    def to_host(self, x: Tensor) -> NDArray[Any]:
        return np.asarray(x)

    def from_host(self, array: NDArray[Any], out: Tensor | None = None) -> Tensor:
        if out is None:
            return array
        out[...] = array
        return out

    def zeros(self, count: int, dtype: str) -> Tensor:
        return self.from_host(np.zeros(count, numpy_dtype(dtype)))

    def scaled(self, x: Tensor, factor: float, out: Tensor = None) -> Tensor:
        """Return x * factor, in `out` if there is one and tensors are mutable.

        Integers are scaled in double precision, and truncated.
        """
        out = np.empty(x.shape, x.dtype) if out is None else out
        if x.dtype.kind in "iu":
            out[...] = np.trunc(x * float(factor))
        else:
            # In its own type, a 16-bit float would round the factor first.
            wide = np.float32 if x.itemsize == 2 else None
            np.multiply(x, factor, out=out, dtype=wide, casting="unsafe")
        return out

    def pack(self, parts: Sequence[Tensor], factor: float) -> Tensor:
        """Return a new flat tensor of the parts, which have one dtype, times `factor`."""
        flat = pool.empty(sum(part.size for part in parts), numpy_dtype(_name(parts[0].dtype)))
        np.concatenate(parts, axis=None, out=flat)
        return flat if factor == 1 else self.scaled(flat, factor, out=flat)

    def unpack(
        self, flat: Tensor, shapes: Sequence[Shape], factor: float, outs: Sequence[Tensor | None]
    ) -> list[Tensor]:
        """Undo `pack`, into `outs` where they are not None. It may change `flat`, or view it."""
        if factor != 1:
            self.scaled(flat, factor, out=flat)
        parts = np.split(flat, np.cumsum([np.prod(shape, dtype=int) for shape in shapes[:-1]]))
        return [
            self.from_host(part.reshape(shape), out)
            for part, shape, out in zip(parts, shapes, outs, strict=True)
        ]

    # An operation may run on another thread than its caller's, and so on another stream.

    def record_event(self) -> object:
        """Record an event on the current stream, and return it."""
        return None

    def side_stream(
        self, event: object, tensors: Sequence[Tensor]
    ) -> AbstractContextManager[object]:
        """Switch to a side stream, which waits for `event` and will use `tensors`."""
        return nullcontext()

    def wait_event(self, event: object, tensors: Sequence[Tensor]) -> None:
        """Make the current stream wait for `event`, and note that it will use `tensors`."""


HOST = DeviceOps()


def check_dtype(dtype: str, name: str | None) -> None:
    if dtype not in _DTYPES:
        raise TypeError(f"{name or 'the tensor'} has the dtype {dtype}, which cannot be sent")


@functools.cache
def _name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # which takes microseconds


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    return numpy_bfloat16() if name == "bfloat16" else np.dtype(name)
