"""Horovod's API for TensorFlow: `import commlib.tensorflow as hvd`. See docs/tensorflow.md."""

from commlib.training.requirements import require

require("tensorflow", "2.18", conda="commlib-tensorflow", pip="tensorflow")

# ruff: noqa: E402
from commlib.tensorflow import elastic, retracing, state  # noqa: F401
from commlib.tensorflow.batch_norm import SyncBatchNormalization
from commlib.tensorflow.byteps import push_pull
from commlib.tensorflow.collectives import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    join,
    reducescatter,
)
from commlib.tensorflow.compression import Compression
from commlib.tensorflow.optimizer import DistributedOptimizer
from commlib.tensorflow.queries import (
    local_rank_op,
    local_size_op,
    process_set_included_op,
    rank_op,
    size_op,
)
from commlib.tensorflow.state import (
    BroadcastGlobalVariablesHook,
    broadcast_,
    broadcast_global_variables,
    broadcast_object_fn,
    broadcast_variables,
)
from commlib.tensorflow.tape import DistributedGradientTape, PartialDistributedGradientTape
from commlib.training import basics
from commlib.training.basics import *  # noqa: F403
from commlib.training.byteps import declare, resume, suspend

# These two take a `session` too.
allgather_object = state.allgather_object  # type: ignore[assignment]
broadcast_object = state.broadcast_object  # type: ignore[assignment]

__all__ = [
    "BroadcastGlobalVariablesHook", "Compression", "DistributedGradientTape",
    "DistributedOptimizer", "PartialDistributedGradientTape", "SyncBatchNormalization", "allgather",
    "allreduce", "alltoall", "broadcast", "broadcast_", "broadcast_global_variables",
    "broadcast_object_fn", "broadcast_variables", "elastic", "grouped_allgather",
    "grouped_allreduce", "grouped_reducescatter", "join", "local_rank_op", "local_size_op",
    "process_set_included_op", "rank_op", "reducescatter", "size_op",
]  # fmt: skip
__all__ += basics.__all__
__all__ += ["declare", "push_pull", "resume", "suspend"]  # BytePS's
