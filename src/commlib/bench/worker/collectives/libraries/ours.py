"""commlib."""

import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...protocol import ProgramSpec
from .base import Library, members

_CALLS = {
    "allreduce": "allreduce(x, out=x)",
    "allgather": "allgather(x, out=y)",
    "alltoall": "alltoall(x, out=y)",
    "barrier": "barrier()",
    "broadcast": "broadcast(x)",
    "gather": "gather(x, out=y)",
    "reduce": "reduce(x, out=x if is_root else None)",
    "scatter": "scatter(x, out=y)",
    "reducescatter": "reduce_scatter(x, out=y)",
    "send": "send({}, partner)",
    "recv": "recv({}, partner)",
    "isend": "isend({}, partner)",
    "irecv": "irecv({}, partner)",
    "wait": "for request in {}: request.wait()",
    "sendrecv": "sendrecv(x, partner, y, partner)",
    "sendrecv_column": "sendrecv(x, partner, y, partner)",
    "recv_any": "recv(y, ANY, ANY, status=status); source = status.src; tag = status.tag",
    "recv_any_tag": "recv(y, partner, ANY, status=status); tag = status.tag",
    "reply": "send(x, source, tag)",
    "send_object": "send_object(task, partner)",
    "recv_any_object": "result[0] = recv_object(ANY, ANY, status=status); "
    "source = status.src; tag = status.tag",
    "recv_any_tag_object": "result[0] = recv_object(partner, ANY, status=status); tag = status.tag",
    "reply_object": "send_object(task, source, tag)",
}


class Commlib(Library):
    calls = _CALLS

    @staticmethod
    def load(spec: ProgramSpec) -> str:
        import commlib

        return f"commlib {commlib.__version__}"

    def __init__(self, spec: ProgramSpec) -> None:
        import commlib

        self._comm = comm = commlib.init()
        self.rank, self.size, self.local_rank = comm.rank, comm.size, comm.local_rank
        self.names = members(
            comm,
            "allreduce allgather alltoall barrier broadcast gather reduce scatter reduce_scatter "
            "send recv isend irecv sendrecv send_object recv_object",
        )
        self.names.update(ANY=commlib.ANY, status=commlib.Status())

    def close(self) -> None:
        self._comm.close()


class CommlibShared(Commlib):
    def empty(self, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        array: NDArray[Any] = self._comm.empty(count, dtype)
        return array


class CommlibTensors(Commlib):
    takes_arrays = False

    def empty(self, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """The memory is PyTorch's, which commlib treats differently from NumPy's."""
        torch = importlib.import_module("torch")
        integers: NDArray[Any] = torch.empty(
            count, dtype=getattr(torch, f"int{8 * dtype.itemsize}")
        ).numpy()
        return integers.view(dtype)
