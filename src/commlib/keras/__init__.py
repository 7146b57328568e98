"""Horovod's API for Keras 3, on any of its back ends: `import commlib.keras as hvd`.

See docs/tensorflow.md.
"""

from commlib.training.requirements import require

require("keras", "3.5", conda="commlib-keras", pip="keras")

# ruff: noqa: E402
from commlib.keras import callbacks, elastic
from commlib.keras.byteps import push_pull
from commlib.keras.compression import Compression
from commlib.keras.loading import load_model
from commlib.keras.optimizer import DistributedOptimizer, PartialDistributedOptimizer
from commlib.keras.values import (
    allgather,
    allreduce,
    broadcast,
    broadcast_global_variables,
    broadcast_variables,
    reducescatter,
)
from commlib.training import basics
from commlib.training.basics import *  # noqa: F403
from commlib.training.byteps import declare, resume, suspend

__all__ = [
    "Compression", "DistributedOptimizer", "PartialDistributedOptimizer", "allgather", "allreduce",
    "broadcast", "broadcast_global_variables", "broadcast_variables", "callbacks", "elastic",
    "load_model", "reducescatter",
]  # fmt: skip
__all__ += basics.__all__
__all__ += ["declare", "push_pull", "resume", "suspend"]  # BytePS's
