"""The job's numbers as tensors, which a graph reads each time that it runs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from commlib.tensorflow import bridge
from commlib.training import basics
from commlib.training.device_ops import Tensor
from commlib.training.process_sets import ProcessSet

# What process_set_included_op gives, as in Horovod.
_NOT_INITIALIZED, _UNKNOWN_SET = -1, -2


def rank_op(name: str | None = None) -> Tensor:
    """Return `rank()` as an int32 tensor, which a graph reads each time that it runs.

    Args:
        name: The name of the op.
    """
    return _read(basics.rank, name)


def local_rank_op(name: str | None = None) -> Tensor:
    """Return `local_rank()` as an int32 tensor, which a graph reads each time that it runs.

    Args:
        name: The name of the op.
    """
    return _read(basics.local_rank, name)


def local_size_op(name: str | None = None) -> Tensor:
    """Return `local_size()` as an int32 tensor, which a graph reads each time that it runs.

    Args:
        name: The name of the op.
    """
    return _read(basics.local_size, name)


def size_op(process_set_id: int = 0, name: str | None = None) -> Tensor:
    """Return a process set's size as an int32 tensor, which a graph reads each time that it runs.

    Args:
        process_set_id: The id of a process set. 0 is the global one.
        name: The name of the op.

    Raises:
        ValueError: No process set has this id.
    """

    def size() -> int:
        process_set = basics.session().sets.get(process_set_id)
        if process_set is None:
            raise ValueError(f"no process set has the id {process_set_id!r}")
        return process_set.size() or 0

    return _read(size, name)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Tensor:
    """Return whether this rank is in a process set, each time that a graph runs.

    Args:
        process_set_id: The id of a process set. 0 is the global one.
        name: The name of the op.

    Returns:
        An int32 tensor: 1 inside the set, 0 outside it, -1 before `init`, and -2 for an unknown id.
    """

    def included() -> int:
        if not basics.is_initialized():
            return _NOT_INITIALIZED
        process_set = basics.session().sets.get(process_set_id)
        return _UNKNOWN_SET if process_set is None else bool(process_set.included())

    return _read(included, name)


def size_in(process_set: ProcessSet, dtype: Any) -> Tensor:
    """An elastic job changes it, so a graph must not have it as a constant."""
    return tf.cast(_read(lambda: process_set.negotiator().size, None), dtype)


def rank_in(process_set: ProcessSet) -> Tensor:
    return _read(lambda: process_set.negotiator().rank, None)


def _read(query: Callable[[], int], name: str | None) -> Tensor:
    if tf.executing_eagerly():
        return tf.constant(int(query()), tf.int32)
    bridge.refuse_xla()
    value = tf.numpy_function(lambda: np.int32(query()), [], tf.int32, name=name)
    value.set_shape([])
    return value
