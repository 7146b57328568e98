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
    """Reduce an array over the current ranks.

    Args:
        array: This rank's values, of the same shape and dtype on all ranks.
        op: `Average`, `Sum`, `Min`, `Max`, `Product` or `Adasum`.
        name: Matches the call with the other ranks'. Calls without a name match by their order.
        process_set: The ranks that take part.

    Returns:
        The result, in a new array.

    Raises:
        TypeError: The dtype cannot be sent, or does not allow this `op`.
        ValueError: `op` is not valid.
        MismatchError: The ranks disagree on the call, or another rank passed a bad argument.
        PeerLostError: A rank has died or left.
        CommTimeoutError: A rank did not make the call in time.
    """
    op = collectives.choose_op(op, None)
    call = collectives.allreduce([np.asarray(array)], op=op, name=name, process_set=process_set)
    return np.asarray(call.wait()[0])


@rejects_on_failure("allgather")
def allgather(
    array: ArrayLike, name: str | None = None, process_set: ProcessSet = global_process_set
) -> NDArray[Any]:
    """Concatenate every rank's array along axis 0.

    Args:
        array: This rank's values. The length of axis 0 may differ between ranks.
        name: Matches the call with the other ranks'. Calls without a name match by their order.
        process_set: The ranks that take part.

    Returns:
        The ranks' arrays in rank order, as one new array.

    Raises:
        TypeError: The dtype cannot be sent.
        MismatchError: The ranks disagree on the call, or another rank passed a bad argument.
        PeerLostError: A rank has died or left.
        CommTimeoutError: A rank did not make the call in time.
    """
    call = collectives.allgather([np.asarray(array)], name=name, process_set=process_set)
    return np.asarray(call.wait()[0])


@rejects_on_failure("broadcast")
def broadcast(
    array: ArrayLike,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> NDArray[Any]:
    """Send an array from one rank to all.

    Args:
        array: An array of the same shape and dtype on all ranks. It is not changed.
        root_rank: The sender's rank in the job, whatever the process set.
        name: Matches the call with the other ranks'. Calls without a name match by their order.
        process_set: The ranks that take part.

    Returns:
        A copy of the root's array.

    Raises:
        TypeError: The dtype cannot be sent.
        ValueError: The root is not in the process set.
        MismatchError: The ranks disagree on the call, or another rank passed a bad argument.
        PeerLostError: A rank has died or left.
        CommTimeoutError: A rank did not make the call in time.
    """
    call = collectives.broadcast([np.asarray(array)], root_rank, name=name, process_set=process_set)
    return np.asarray(call.wait()[0])
