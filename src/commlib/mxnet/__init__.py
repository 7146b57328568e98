"""Horovod's API for MXNet: `import commlib.mxnet as hvd`. docs/horovod.md is the manual."""

from commlib.mxnet.byteps import (
    byteps_declare_tensor,
    byteps_push_pull,
    push_pull,
    push_pull_inplace,
)
from commlib.mxnet.compression import Compression
from commlib.mxnet.operations import (
    allgather,
    allreduce,
    allreduce_,
    alltoall,
    broadcast,
    broadcast_,
    grouped_allgather,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_reducescatter,
    reducescatter,
)
from commlib.mxnet.optimizers import DistributedOptimizer, DistributedTrainer
from commlib.mxnet.parameters import broadcast_parameters
from commlib.training import basics
from commlib.training.basics import *  # noqa: F403
from commlib.training.byteps import declare, resume, suspend

__all__ = [
    "Compression", "DistributedOptimizer", "DistributedTrainer", "allgather", "allreduce",
    "allreduce_", "alltoall", "broadcast", "broadcast_", "broadcast_parameters",
    "grouped_allgather", "grouped_allreduce", "grouped_allreduce_", "grouped_reducescatter",
    "reducescatter",
]  # fmt: skip
__all__ += basics.__all__
__all__ += [
    "byteps_declare_tensor",
    "byteps_push_pull",
    "declare",
    "push_pull",
    "push_pull_inplace",
    "resume",
    "suspend",
]  # BytePS's
