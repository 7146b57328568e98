"""Elastic training of plain objects and NumPy arrays, with no framework. See docs/elastic.md."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from commlib.training import basics, collectives, elastic
from commlib.training.basics import *  # noqa: F403
from commlib.training.elastic import *  # noqa: F403
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.rejection import rejects_on_failure

__all__ = ["allgather", "allreduce", "broadcast"]
__all__ += basics.__all__
__all__ += elastic.__all__


@rejects_on_failure("allreduce")
def allreduce(
    array: ArrayLike,
    op: int = basics.Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> NDArray[Any]:
    """Return the reduction over the current ranks, by default the average."""
    op = collectives.choose_op(op, None)
    call = collectives.allreduce([np.asarray(array)], op=op, name=name, process_set=process_set)
    return np.asarray(call.wait()[0])


@rejects_on_failure("allgather")
def allgather(
    array: ArrayLike, name: str | None = None, process_set: ProcessSet = global_process_set
) -> NDArray[Any]:
    """Join every rank's array along axis 0, whose length may differ by rank."""
    call = collectives.allgather([np.asarray(array)], name=name, process_set=process_set)
    return np.asarray(call.wait()[0])


@rejects_on_failure("broadcast")
def broadcast(
    array: ArrayLike,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> NDArray[Any]:
    """Return a copy of the root's array."""
    call = collectives.broadcast([np.asarray(array)], root_rank, name=name, process_set=process_set)
    return np.asarray(call.wait()[0])
