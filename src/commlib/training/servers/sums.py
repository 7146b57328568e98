"""A worker's side of a sum or a mean through the servers."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from commlib.training.device_ops import HOST, DeviceOps, Tensor, numpy_dtype
from commlib.training.servers import pieces
from commlib.training.servers.client import Chunk, ServerClient
from commlib.training.servers.protocol import Opcode, Tag

Op = Literal["sum", "mean"]


def allreduce(
    client: ServerClient, device_ops: DeviceOps, x: Tensor, op: Op, out: Tensor | None
) -> Tensor:
    """As `Communicator.allreduce` over the workers. `out` may be `x`, but no other overlap."""
    dtype, shape = device_ops.describe(x)
    # A host's sum of these could overflow where the mean does not.
    local_op: Op = op if dtype == "float16" else "sum"
    with client.using(Tag.COLLECTIVE):
        total = client.local_comm.reduce(x, local_op) if client.local_comm else x
        result = _result_buffer(out if device_ops is HOST else None, dtype, shape)
        if client.pushes:
            if client.local_comm and device_ops is not HOST:
                client.local_comm._await_device()  # or an aborted sum would reach the other hosts
            values = np.ascontiguousarray(device_ops.to_host(total), result.dtype)
            command = Opcode.SUM, values.size, dtype, op, local_op
            push_and_pull(client, Tag.COLLECTIVE, command, values.reshape(-1), result.reshape(-1))
        if client.local_comm:
            client.local_comm.broadcast(result)
    return out if result is out else device_ops.from_host(result, out)


def push_and_pull(
    client: ServerClient,
    tag: Tag,
    command: tuple[Any, ...],
    values: NDArray[Any],
    result: NDArray[Any],
) -> None:
    """Send the pieces of a flat array, and receive the servers' replies in another."""
    plan = pieces.cut(values.size, values.nbytes, client.layout)

    def chunks() -> Iterator[Chunk]:
        for _, server, start, stop in plan:
            yield Chunk(server, values[start:stop], result[start:stop])

    client.send_command({piece.server for piece in plan}, tag, *command)
    client.stream(tag, chunks())


def _result_buffer(out: NDArray[Any] | None, dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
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
