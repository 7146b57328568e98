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
    """Return the reduction over the ranks, which by default is the average."""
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
    """`allreduce` in place."""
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
    """`allreduce` of several arrays, as one operation."""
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
    """`grouped_allreduce` in place."""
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
    """Join the ranks' arrays along axis 0, whose length may differ by rank."""
    return grouped_allgather([tensor], name, priority, process_set)[0]


@rejects_on_failure("allgather")
def grouped_allgather(
    tensors: Sequence[Array],
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> list[Array]:
    """`allgather` of several arrays, as one operation."""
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
    """Return the array of `root_rank`, which is a rank of the job whatever the process set."""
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
    """`broadcast` in place."""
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
    """Send `splits[r]` rows to rank r, or equal shares, and return the rows that arrive.

    With `splits`, the result is `(rows, received_splits)`.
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
    """Return this rank's rows of the reduction. The first ranks get any rows that are left over."""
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
    """`reducescatter` of several arrays, as one operation."""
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
