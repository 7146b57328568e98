"""Collectives on NDArrays, with Horovod's signatures. Each returns when its result is ready."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from commlib.mxnet.arrays import Array, HostViews, copy_like, empty_like
from commlib.mxnet.framework import mx
from commlib.training import collectives
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.reduction import ReduceOp
from commlib.training.rejection import rejects_on_failure


@rejects_on_failure("allreduce")
def allreduce(
    tensor: Array,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: ReduceOp | None = None,
) -> Array:
    """Reduce a tensor over the ranks.

    Args:
        tensor: This rank's dense NDArray.
        average: True for the average and False for the sum, in place of `op`.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.
        op: The reduction, by default `Average`.

    Returns:
        A new tensor with the reduction.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    return grouped_allreduce(
        [tensor], average, name, priority, prescale_factor, postscale_factor, process_set, op
    )[0]


@rejects_on_failure("allreduce")
def allreduce_(
    tensor: Array,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: ReduceOp | None = None,
) -> Array:
    """Reduce a tensor over the ranks, in place.

    Args:
        tensor: This rank's dense NDArray.
        average: True for the average and False for the sum, in place of `op`.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.
        op: The reduction, by default `Average`.

    Returns:
        `tensor`, which now holds the reduction.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    return grouped_allreduce_(
        [tensor], average, name, priority, prescale_factor, postscale_factor, process_set, op
    )[0]


@rejects_on_failure("allreduce")
def grouped_allreduce(
    tensors: Sequence[Array],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: ReduceOp | None = None,
) -> list[Array]:
    """Do `allreduce` for several tensors, as one operation.

    Args:
        tensors: This rank's dense NDArrays.
        average: True for the average and False for the sum, in place of `op`.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.
        op: The reduction, by default `Average`.

    Returns:
        A list with the result for each tensor.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    inputs = HostViews(tensors)
    outputs = HostViews([empty_like(x) for x in inputs.tensors], writable=True)
    op = collectives.choose_op(op, average)
    _reduce(inputs, outputs, op, name, priority, prescale_factor, postscale_factor, process_set)
    return outputs.tensors


@rejects_on_failure("allreduce")
def grouped_allreduce_(
    tensors: Sequence[Array],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: ReduceOp | None = None,
) -> Sequence[Array]:
    """Do `allreduce_` for several tensors, as one operation.

    Args:
        tensors: This rank's dense NDArrays.
        average: True for the average and False for the sum, in place of `op`.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.
        op: The reduction, by default `Average`.

    Returns:
        The same tensors, which now hold the reductions.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    views = HostViews(tensors, writable=True)
    op = collectives.choose_op(op, average)
    _reduce(views, views, op, name, priority, prescale_factor, postscale_factor, process_set)
    return tensors


def _reduce(
    inputs: HostViews,
    outputs: HostViews,
    op: ReduceOp,
    name: str | None,
    priority: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> None:
    collectives.allreduce(
        inputs.arrays,
        outs=outputs.arrays,
        op=op,
        name=name,
        priority=priority,
        prescale=prescale,
        postscale=postscale,
        process_set=process_set,
    ).wait()
    outputs.write_back()


@rejects_on_failure("allgather")
def allgather(
    tensor: Array,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Array:
    """Concatenate the ranks' tensors along axis 0, whose length may differ by rank.

    Args:
        tensor: This rank's dense NDArray.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        process_set: The ranks that take part.

    Returns:
        The ranks' tensors, concatenated in rank order.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    return grouped_allgather([tensor], name, priority, process_set)[0]


@rejects_on_failure("allgather")
def grouped_allgather(
    tensors: Sequence[Array],
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> list[Array]:
    """Do `allgather` for several tensors, as one operation.

    Args:
        tensors: This rank's dense NDArrays.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        process_set: The ranks that take part.

    Returns:
        A list with the result for each tensor.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    inputs = HostViews(tensors)
    results = collectives.allgather(
        inputs.arrays, name=name, priority=priority, process_set=process_set
    ).wait()
    return list(map(copy_like, inputs.tensors, results))


@rejects_on_failure("broadcast")
def broadcast(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Array:
    """Send the root's tensor to every rank.

    Args:
        tensor: This rank's dense NDArray.
        root_rank: The rank that sends, as a rank of the whole job.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        process_set: The ranks that take part.

    Returns:
        A copy of the root's tensor.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    copy = copy_like(tensor, *HostViews([tensor]).arrays)
    return broadcast_(copy, root_rank, name, priority, process_set)


@rejects_on_failure("broadcast")
def broadcast_(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Array:
    """Overwrite a tensor with the root's.

    Args:
        tensor: This rank's dense NDArray.
        root_rank: The rank that sends, as a rank of the whole job.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        process_set: The ranks that take part.

    Returns:
        `tensor`, which now holds the root's values.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    views = HostViews([tensor], writable=True)
    collectives.broadcast(
        views.arrays,
        root_rank,
        in_place=True,
        name=name,
        priority=priority,
        process_set=process_set,
    ).wait()
    views.write_back()
    return tensor


@rejects_on_failure("alltoall")
def alltoall(
    tensor: Array,
    splits: Any = None,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Array | tuple[Array, Array]:
    """Send some of a tensor's rows to each rank.

    Args:
        tensor: This rank's dense NDArray.
        splits: How many rows go to each rank. By default they are divided evenly.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        process_set: The ranks that take part.

    Returns:
        The rows that were sent to this rank. With `splits`, a pair of those and the number of rows
        from each rank.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    (array,) = HostViews([tensor]).arrays
    counts = None if splits is None else _counts(splits)
    rows, received = collectives.alltoall(
        array, counts, name=name, priority=priority, process_set=process_set
    ).wait()
    if splits is None:
        return copy_like(tensor, rows)
    return copy_like(tensor, rows), mx.nd.array(received, ctx=mx.cpu(), dtype="int32")


def _counts(splits: Any) -> list[int]:
    values = splits.asnumpy() if isinstance(splits, mx.nd.NDArray) else np.asarray(splits)
    # Whole floats pass, because that is what mx.nd.array makes of a list of ints.
    if values.ndim != 1 or values.dtype.kind not in "iuf" or np.any(values % 1):
        raise ValueError(f"splits must be a list of whole numbers, not {values.tolist()!r}")
    return [int(value) for value in values]


@rejects_on_failure("reducescatter")
def reducescatter(
    tensor: Array,
    op: ReduceOp = ReduceOp.Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Array:
    """Reduce a tensor over the ranks, and divide its rows among them.

    Args:
        tensor: This rank's dense NDArray.
        op: The reduction, by default `Average`.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        process_set: The ranks that take part.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.

    Returns:
        This rank's rows of the reduction. The first ranks get any rows that are left over.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    return grouped_reducescatter(
        [tensor], op, name, priority, process_set, prescale_factor, postscale_factor
    )[0]


@rejects_on_failure("reducescatter")
def grouped_reducescatter(
    tensors: Sequence[Array],
    op: ReduceOp = ReduceOp.Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Array]:
    """Do `reducescatter` for several tensors, as one operation.

    Args:
        tensors: This rank's dense NDArrays.
        op: The reduction, by default `Average`.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        process_set: The ranks that take part.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.

    Returns:
        A list with the result for each tensor.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    inputs = HostViews(tensors)
    results = collectives.reducescatter(
        inputs.arrays,
        op=collectives.choose_op(op, None),
        name=name,
        priority=priority,
        prescale=prescale_factor,
        postscale=postscale_factor,
        process_set=process_set,
    ).wait()
    return list(map(copy_like, inputs.tensors, results))
