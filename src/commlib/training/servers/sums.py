"""A worker's side of a sum or a mean through the servers."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from commlib.training.servers import pieces
from commlib.training.servers.link import Link, Parcel
from commlib.training.servers.wire import Lane, Verb
from commlib.training.spaces import HOST, Space, Tensor, numpy_dtype

Op = Literal["sum", "mean"]


def allreduce(link: Link, space: Space, x: Tensor, op: Op, out: Tensor | None) -> Tensor:
    """As `Communicator.allreduce` over the workers. `out` is None, `x`, or apart from `x`."""
    dtype, shape = space.describe(x)
    # A host's sum of these could overflow where the mean does not.
    within: Op = op if dtype == "float16" else "sum"
    with link.using(Lane.TOGETHER):
        total = link.team.reduce(x, within) if link.team else x
        result = _place(out if space is HOST else None, dtype, shape)
        if link.pushes:
            if link.team and space is not HOST:
                link.team._await_device()  # or an aborted sum would reach the other hosts
            values = np.ascontiguousarray(space.to_host(total), result.dtype)
            order = Verb.SUM, values.size, dtype, op, within
            push_and_pull(link, Lane.TOGETHER, order, values.reshape(-1), result.reshape(-1))
        if link.team:
            link.team.broadcast(result)
    return out if result is out else space.from_host(result, out)


def push_and_pull(
    link: Link, lane: Lane, order: tuple[Any, ...], values: NDArray[Any], result: NDArray[Any]
) -> None:
    """Send the pieces of a flat array, and receive the servers' answers in another."""
    plan = pieces.cut(values.size, values.nbytes, link.layout)

    def parcels() -> Iterator[Parcel]:
        for _, server, start, stop in plan:
            yield Parcel(server, values[start:stop], result[start:stop])

    link.order({piece.server for piece in plan}, lane, *order)
    link.stream(lane, parcels())


def _place(out: NDArray[Any] | None, dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
    if (
        out is not None
        and out.flags.carray
        and (out.dtype, out.shape) == (numpy_dtype(dtype), shape)
    ):
        return out
    # Of the alignment that lets TensorFlow and JAX take it without a copy.
    size = int(np.prod(shape)) * numpy_dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(numpy_dtype(dtype)).reshape(shape)
