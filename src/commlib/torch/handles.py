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
    """Return whether an operation has ended.

    Args:
        handle: The result of one of the `_async` functions.

    Returns:
        True if `synchronize` would return or raise at once.

    Raises:
        ValueError: `handle` is something else.
    """
    return _checked(handle).operation.done


def synchronize(handle: Handle) -> Any:
    """Wait for an operation.

    For floats on a GPU the current stream waits, and the caller does not.

    Args:
        handle: The result of one of the `_async` functions.

    Returns:
        What the blocking call would return, with no gradient.

    Raises:
        ValueError: `handle` is something else.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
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
    """Start `allreduce` in the background.

    Args:
        tensor: This rank's tensor. Do not change it until `synchronize` has returned.
        average: True for the average and False for the sum, in place of `op`.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        op: The reduction, by default `Average`.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        A handle for `poll` and `synchronize`.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """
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
    """Start `allreduce_` in the background.

    Args:
        tensor: This rank's tensor. Do not change it until `synchronize` has returned.
        average: True for the average and False for the sum, in place of `op`.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        op: The reduction, by default `Average`.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        A handle for `poll` and `synchronize`.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """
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
    """Start `grouped_allreduce` in the background.

    Args:
        tensors: This rank's tensors. Do not change them until `synchronize` has returned.
        average: True for the average and False for the sum, in place of `op`.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        op: The reduction, by default `Average`.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        A handle for `poll` and `synchronize`.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """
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
    """Start `grouped_allreduce_` in the background.

    Args:
        tensors: This rank's tensors. Do not change them until `synchronize` has returned.
        average: True for the average and False for the sum, in place of `op`.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        op: The reduction, by default `Average`.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        A handle for `poll` and `synchronize`.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """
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
    """Start `reducescatter` in the background.

    Args:
        tensor: This rank's tensor. Do not change it until `synchronize` has returned.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        op: The reduction, by default `Average`.
        process_set: The ranks that take part.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.

    Returns:
        A handle for `poll` and `synchronize`.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """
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
    """Start `grouped_reducescatter` in the background.

    Args:
        tensors: This rank's tensors. Do not change them until `synchronize` has returned.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        op: The reduction, by default `Average`.
        process_set: The ranks that take part.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.

    Returns:
        A handle for `poll` and `synchronize`.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """
    options = ReduceOptions(choose_op(op, None), prescale_factor, postscale_factor, process_set)
    return submission.reducescatter(as_group(tensors), name, options).in_background(list)


@rejects_on_failure("allgather")
def allgather_async(
    tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    """Start `allgather` in the background.

    Args:
        tensor: This rank's tensor. Do not change it until `synchronize` has returned.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.

    Returns:
        A handle for `poll` and `synchronize`.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """
    return submission.allgather([tensor], name, process_set).in_background(_first)


@rejects_on_failure("allgather")
def grouped_allgather_async(
    tensors: Sequence[torch.Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Start `grouped_allgather` in the background.

    Args:
        tensors: This rank's tensors. Do not change them until `synchronize` has returned.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.

    Returns:
        A handle for `poll` and `synchronize`.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """
    return submission.allgather(as_group(tensors), name, process_set).in_background(list)


@rejects_on_failure("broadcast")
def broadcast_async(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Start `broadcast` in the background.

    Args:
        tensor: This rank's tensor. Do not change it until `synchronize` has returned.
        root_rank: The rank that sends, as a rank of the whole job.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.

    Returns:
        A handle for `poll` and `synchronize`.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """
    return submission.broadcast([tensor], root_rank, name, process_set).in_background(_first)


@rejects_on_failure("broadcast")
def broadcast_async_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Start `broadcast_` in the background.

    Args:
        tensor: This rank's tensor. Do not change it until `synchronize` has returned.
        root_rank: The rank that sends, as a rank of the whole job.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.

    Returns:
        A handle for `poll` and `synchronize`.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """
    handle = submission.broadcast([tensor], root_rank, name, process_set, in_place=True)
    return handle.in_background(_first)


@rejects_on_failure("alltoall")
def alltoall_async(
    tensor: torch.Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Start `alltoall` in the background.

    Args:
        tensor: This rank's tensor. Do not change it until `synchronize` has returned.
        splits: How many rows go to each rank. By default they are divided evenly.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.

    Returns:
        A handle for `poll` and `synchronize`. Its result is always a pair: the rows, and the number
        of rows from each rank.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """
    handle = submission.alltoall(tensor, splits, name, process_set)
    return handle.in_background(lambda pair: (pair[0], pair[1].int()))
