"""Any MPI, through mpi4py."""

from typing import Any

import numpy as np

from ...protocol import ProgramSpec, UnsupportedError
from .base import Library, members

_CALLS = {
    "allreduce": "Allreduce(IN_PLACE, x)",
    "allgather": "Allgather(x, y)",
    "alltoall": "Alltoall(x, y)",
    "barrier": "Barrier()",
    "broadcast": "Bcast(x)",
    "gather": "Gather(x, y)",
    "reduce": "Reduce(IN_PLACE, x) if is_root else Reduce(x, None)",
    "scatter": "Scatter(x, y)",
    "reducescatter": "Reduce_scatter_block(x, y)",
    "reducescatter/counts": "Reduce_scatter(x, y, counts)",
    "send": "Send({}, partner)",
    "recv": "Recv({}, partner)",
    "isend": "Isend({}, partner)",
    "irecv": "Irecv({}, partner)",
    "wait": "Waitall({})",
}

_TYPES = {
    "float16": "FLOAT16_T",
    "bfloat16": "BFLOAT16_T",
    "float32": "FLOAT",
    "float64": "DOUBLE",
    "int32": "INT32_T",
    "int64": "INT64_T",
}


class Mpi(Library):
    calls = _CALLS

    @staticmethod
    def load(spec: ProgramSpec) -> str:
        import mpi4py

        mpi4py.rc.initialize = False
        from mpi4py import MPI

        vendor, release = MPI.get_vendor()
        return f"{vendor} {'.'.join(map(str, release))}, mpi4py {mpi4py.__version__}"

    def __init__(self, spec: ProgramSpec) -> None:
        from mpi4py import MPI

        if not MPI.Is_initialized():
            # mpi4py would ask for MPI_THREAD_MULTIPLE, whose locks slow every call.
            MPI.Init_thread(MPI.THREAD_SINGLE)
        self._mpi, world = MPI, MPI.COMM_WORLD
        world.Set_errhandler(MPI.ERRORS_RETURN)
        self.rank, self.size = world.rank, world.size
        self.local_rank = world.Split_type(MPI.COMM_TYPE_SHARED).rank
        self.names = members(
            world,
            "Allreduce Allgather Alltoall Barrier Bcast Gather Reduce Scatter "
            "Reduce_scatter_block Reduce_scatter Send Recv Isend Irecv",
        )
        self.names.update(IN_PLACE=MPI.IN_PLACE, Waitall=MPI.Request.Waitall)

    def argument(self, tensor: Any, dtype: str) -> Any:
        # Naming the type saves mpi4py from working it out in every call.
        datatype = getattr(self._mpi, _TYPES[dtype], self._mpi.DATATYPE_NULL)
        if datatype == self._mpi.DATATYPE_NULL:
            raise UnsupportedError(f"has no {dtype}")
        # NumPy will not export bfloat16.
        return tensor.view(np.uint8) if isinstance(tensor, np.ndarray) else tensor, datatype

    def close(self) -> None:
        self._mpi.Finalize()
