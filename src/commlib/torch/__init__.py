"""Horovod's API for PyTorch: `import commlib.torch as hvd`. docs/horovod.md is its manual."""

# ruff: noqa: E402, F403
from contextlib import suppress

from commlib.training.requirements import require

require("torch", "2.5", conda="commlib-pytorch", pip="torch")

from commlib.errors import CommError as HorovodInternalError
from commlib.torch import elastic, handles, operations, parallel
from commlib.torch.byteps import (
    byteps_push_pull,
    push_pull,
    push_pull_async,
    push_pull_async_inplace,
    push_pull_inplace,
)
from commlib.torch.compression import Compression
from commlib.torch.handles import *
from commlib.torch.joining import join
from commlib.torch.operations import *
from commlib.torch.optimizer import DistributedOptimizer
from commlib.torch.sparse import sparse_allreduce_async
from commlib.torch.state import broadcast_optimizer_state, broadcast_parameters
from commlib.torch.sync_batch_norm import SyncBatchNorm
from commlib.training import algorithms, basics
from commlib.training.basics import *
from commlib.training.byteps import declare, resume, suspend

# This registers the back end, which needs more of PyTorch than the rest does.
with suppress(ImportError):
    import commlib.torch_distributed  # noqa: F401

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "HorovodInternalError",
    "SyncBatchNorm",
    "algorithms",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "elastic",
    "join",
    "sparse_allreduce_async",
]
__all__ += basics.__all__
__all__ += handles.__all__
__all__ += operations.__all__
__all__ += [
    "byteps_push_pull",
    "declare",
    "parallel",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_inplace",
    "resume",
    "suspend",
]  # BytePS's
