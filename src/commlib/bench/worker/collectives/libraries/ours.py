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
        self.names = members(comm, " ".join(_CALLS.keys() - {"reducescatter", "wait"}))
        self.names["reduce_scatter"] = comm.reduce_scatter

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
