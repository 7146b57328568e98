"""A worker's program: `torch.distributed` on a process group that does nothing.

That is the least that a back end written in Python can cost. Its methods return None in place of
a `Work`, so PyTorch has nothing to wait for. PyTorch 2.7 does not accept that.
"""

from typing import Any

import numpy as np
import torch.distributed as dist

import commlib
from commlib.bench.worker.collectives import rank
from commlib.bench.worker.collectives.libraries import LIBRARIES
from commlib.bench.worker.collectives.libraries.torch import TorchDistributed
from commlib.bench.worker.protocol import ProgramSpec
from commlib.torch_distributed._compat import with_private_aliases


@with_private_aliases
class _EmptyGroup(dist.ProcessGroup):  # type: ignore[misc]
    def allreduce(self, tensors: Any, opts: Any) -> None:
        pass

    def allgather(self, outs: Any, xs: Any, opts: Any) -> None:
        pass

    broadcast = allreduce
    all_gather_single = reduce_scatter = reduce_scatter_single = allgather


class _EmptyBackend(TorchDistributed):
    def __init__(self, spec: ProgramSpec) -> None:
        super().__init__(spec)
        self.calls = {**self.calls, "barrier": "pass"}


class Rank(rank.Rank):
    """It has no results to check, and its ranks agree on the number of passes through commlib."""

    def __init__(self, spec: ProgramSpec) -> None:
        self._comm = commlib.init()
        LIBRARIES["empty"] = _EmptyBackend
        dist.Backend.register_backend(
            "empty", lambda store, rank, size, timeout: _EmptyGroup(rank, size), devices=["cpu"]
        )
        super().__init__(spec)

    def prepare(self, *args: Any, **kwargs: Any) -> int:
        super().prepare(*args, **kwargs)
        return 0

    def verify(self) -> int:
        return 0

    def close(self) -> None:
        self._comm.close()

    def _mean(self, value: float) -> float:
        return float(self._comm.allreduce(np.array([value]), "mean")[0])
