"""The asynchronous collectives, with Horovod's signatures. Their results carry no gradient.

Leave an operation's tensors alone until `synchronize` has returned.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch

from commlib.torch import submission
from commlib.torch.submission import Handle, ReduceOptions, Splits
from commlib.torch.tensors import as_group
from commlib.training.collectives import choose_op
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.reduction import ReduceOp
from commlib.training.rejection import rejects_on_failure

__all__ = [
    "allgather_async", "allreduce_async", "allreduce_async_", "alltoall_async", "broadcast_async",
    "broadcast_async_", "grouped_allgather_async", "grouped_allreduce_async",
    "grouped_allreduce_async_", "grouped_reducescatter_async", "poll", "reducescatter_async",
    "synchronize",
]  # fmt: skip

_first = itemgetter(0)


def poll(handle: Handle) -> bool:
    """Tell whether `synchronize` would return or raise at once."""
    return _checked(handle).operation.done


def synchronize(handle: Handle) -> Any:
    """Return the result. For floats on a GPU the current stream waits, and the caller does not."""
    return _checked(handle).result()


def _checked(handle: Handle) -> Handle:
    if not isinstance(handle, Handle):
        raise ValueError(f"handle must come from one of the _async functions, but is {handle!r}")
    return handle


@rejects_on_failure("allreduce")
def allreduce_async(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    options = ReduceOptions(choose_op(op, average), prescale_factor, postscale_factor, process_set)
    return submission.allreduce([tensor], name, options).in_background(_first)


@rejects_on_failure("allreduce")
def allreduce_async_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    options = ReduceOptions(choose_op(op, average), prescale_factor, postscale_factor, process_set)
    return submission.allreduce([tensor], name, options, in_place=True).in_background(_first)


@rejects_on_failure("allreduce")
def grouped_allreduce_async(
    tensors: Sequence[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    options = ReduceOptions(choose_op(op, average), prescale_factor, postscale_factor, process_set)
    return submission.allreduce(as_group(tensors), name, options).in_background(list)


@rejects_on_failure("allreduce")
def grouped_allreduce_async_(
    tensors: Sequence[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    options = ReduceOptions(choose_op(op, average), prescale_factor, postscale_factor, process_set)
    return submission.allreduce(as_group(tensors), name, options, in_place=True).in_background(list)


@rejects_on_failure("reducescatter")
def reducescatter_async(
    tensor: torch.Tensor,
    name: str | None = None,
    op: int = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    options = ReduceOptions(choose_op(op, None), prescale_factor, postscale_factor, process_set)
    return submission.reducescatter([tensor], name, options).in_background(_first)


@rejects_on_failure("reducescatter")
def grouped_reducescatter_async(
    tensors: Sequence[torch.Tensor],
    name: str | None = None,
    op: int = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    options = ReduceOptions(choose_op(op, None), prescale_factor, postscale_factor, process_set)
    return submission.reducescatter(as_group(tensors), name, options).in_background(list)


@rejects_on_failure("allgather")
def allgather_async(
    tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    return submission.allgather([tensor], name, process_set).in_background(_first)


@rejects_on_failure("allgather")
def grouped_allgather_async(
    tensors: Sequence[torch.Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    return submission.allgather(as_group(tensors), name, process_set).in_background(list)


@rejects_on_failure("broadcast")
def broadcast_async(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    return submission.broadcast([tensor], root_rank, name, process_set).in_background(_first)


@rejects_on_failure("broadcast")
def broadcast_async_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    handle = submission.broadcast([tensor], root_rank, name, process_set, in_place=True)
    return handle.in_background(_first)


@rejects_on_failure("alltoall")
def alltoall_async(
    tensor: torch.Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """The result is always a pair: the tensor, and the rows that came from each rank."""
    handle = submission.alltoall(tensor, splits, name, process_set)
    return handle.in_background(lambda pair: (pair[0], pair[1].int()))
