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
    "sendrecv": "Sendrecv(x, partner, 0, y, partner, 0)",
    "sendrecv_column": "Sendrecv(x, partner, 0, y, partner, 0)",
    "sendrecv_column/packed": "dense_x[...] = x_column; "
    "Sendrecv(packed_x, partner, 0, packed_y, partner, 0); y_column[...] = dense_y",
    "recv_any": "Recv(y, ANY_SOURCE, ANY_TAG, status); source = status.source; tag = status.tag",
    "recv_any_tag": "Recv(y, partner, ANY_TAG, status); tag = status.tag",
    "reply": "Send(x, source, tag)",
    "send_object": "send(task, partner)",
    "recv_any_object": "result[0] = recv(None, ANY_SOURCE, ANY_TAG, status); "
    "source = status.source; tag = status.tag",
    "recv_any_tag_object": "result[0] = recv(None, partner, ANY_TAG, status); tag = status.tag",
    "reply_object": "send(task, source, tag)",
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
            "Reduce_scatter_block Reduce_scatter Send Recv Isend Irecv Sendrecv send recv",
        )
        self.names.update(members(MPI, "IN_PLACE ANY_SOURCE ANY_TAG"))
        self.names.update(Waitall=MPI.Request.Waitall, status=MPI.Status())
        self._vectors: dict[tuple[str, int, int], Any] = {}

    def argument(self, tensor: Any, dtype: str) -> Any:
        # Naming the type saves mpi4py from working it out in every call.
        datatype = getattr(self._mpi, _TYPES[dtype], self._mpi.DATATYPE_NULL)
        if datatype == self._mpi.DATATYPE_NULL:
            raise UnsupportedError(f"has no {dtype}")
        if not isinstance(tensor, np.ndarray):
            return tensor, datatype
        # NumPy will not export bfloat16.
        if tensor.flags.c_contiguous:
            return tensor.view(np.uint8), datatype
        # A column is one element of a vector type, at the start of its grid.
        key = dtype, len(tensor), tensor.strides[0]
        if key not in self._vectors:
            self._vectors[key] = datatype.Create_hvector(key[1], 1, key[2]).Commit()
        return np.asarray(tensor.base).view(np.uint8), 1, self._vectors[key]

    def close(self) -> None:
        self._mpi.Finalize()
