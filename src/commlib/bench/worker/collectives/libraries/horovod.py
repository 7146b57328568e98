"""Horovod, on PyTorch's tensors."""

import importlib
from typing import Any

from ...protocol import ProgramSpec, UnsupportedError
from .base import Library, members

# With a name that repeats, Horovod's cache skips the negotiation.
_CALLS = {
    "allreduce": "allreduce_(x, op=Sum, name='allreduce')",
    "allgather": "result[0] = allgather(x, name='allgather')",
    "alltoall": "result[0] = alltoall(x, name='alltoall')",
    "barrier": "barrier()",
    "broadcast": "broadcast_(x, 0, name='broadcast')",
    "reducescatter": "result[0] = reducescatter(x, op=Sum, name='reducescatter')",
}


class Horovod(Library):
    calls = _CALLS
    takes_arrays = False

    @staticmethod
    def load(spec: ProgramSpec) -> str:
        if importlib.import_module("horovod.torch").init.__module__.startswith("commlib"):
            raise ImportError("this horovod is commlib's alias, not Horovod itself")
        horovod, torch = map(importlib.import_module, ["horovod", "torch"])
        return f"Horovod {horovod.__version__} with PyTorch {torch.__version__}"

    def __init__(self, spec: ProgramSpec) -> None:
        self._hvd = hvd = importlib.import_module("horovod.torch")
        hvd.init()
        self.rank, self.size, self.local_rank = hvd.rank(), hvd.size(), hvd.local_rank()
        self.names = members(
            hvd, "allreduce_ allgather alltoall barrier broadcast_ reducescatter Sum"
        )

    def argument(self, tensor: Any, dtype: str) -> Any:
        if dtype == "bfloat16":
            raise UnsupportedError("has no bfloat16")
        return tensor

    def close(self) -> None:
        self._hvd.shutdown()
