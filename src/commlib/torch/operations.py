"""The blocking collectives, with Horovod's signatures.

Those whose names end in an underscore work in place, and the others are differentiable.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from commlib.torch import differentiable, submission
from commlib.torch.compression import Compression
from commlib.torch.submission import ReduceOptions, Splits
from commlib.torch.tensors import as_group
from commlib.training.casting import Compressed
from commlib.training.collectives import choose_op
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.reduction import ReduceOp
from commlib.training.rejection import rejects_on_failure

__all__ = [
    "allgather", "allreduce", "allreduce_", "alltoall", "broadcast", "broadcast_",
    "grouped_allgather", "grouped_allreduce", "grouped_allreduce_", "grouped_reducescatter",
    "reducescatter",
]  # fmt: skip


@rejects_on_failure("allreduce")
def allreduce(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Reduce a tensor over the ranks.

    Args:
        tensor: This rank's tensor.
        average: True for the average and False for the sum, in place of `op`.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        compression: `Compression.fp16`, `.bf16`, or an object with `compress` and `decompress`.
        op: The reduction, by default `Average`.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        A new tensor with the reduction.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    options = ReduceOptions(choose_op(op, average), prescale_factor, postscale_factor, process_set)
    return _compressed(differentiable.allreduce, [tensor], name, options, compression)[0]


@rejects_on_failure("allreduce")
def allreduce_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Reduce a tensor over the ranks, in place.

    Args:
        tensor: This rank's tensor.
        average: True for the average and False for the sum, in place of `op`.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        op: The reduction, by default `Average`.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        `tensor`, which now holds the reduction.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    options = ReduceOptions(choose_op(op, average), prescale_factor, postscale_factor, process_set)
    return submission.allreduce([tensor], name, options, in_place=True).tensors()[0]


@rejects_on_failure("allreduce")
def grouped_allreduce(
    tensors: Sequence[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    """Do `allreduce` for several tensors, as one operation.

    Args:
        tensors: This rank's tensors, all on one device.
        average: True for the average and False for the sum, in place of `op`.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        compression: `Compression.fp16`, `.bf16`, or an object with `compress` and `decompress`.
        op: The reduction, by default `Average`.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        A list with the result for each tensor.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    options = ReduceOptions(choose_op(op, average), prescale_factor, postscale_factor, process_set)
    return _compressed(differentiable.allreduce, as_group(tensors), name, options, compression)


@rejects_on_failure("allreduce")
def grouped_allreduce_(
    tensors: Sequence[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    """Do `allreduce_` for several tensors, as one operation.

    Args:
        tensors: This rank's tensors, all on one device.
        average: True for the average and False for the sum, in place of `op`.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        op: The reduction, by default `Average`.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        The same tensors, which now hold the reductions.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    options = ReduceOptions(choose_op(op, average), prescale_factor, postscale_factor, process_set)
    return submission.allreduce(as_group(tensors), name, options, in_place=True).tensors()


@rejects_on_failure("reducescatter")
def reducescatter(
    tensor: torch.Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> torch.Tensor:
    """Reduce a tensor over the ranks, and divide its rows among them.

    Args:
        tensor: This rank's tensor.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        compression: `Compression.fp16`, `.bf16`, or an object with `compress` and `decompress`.
        op: The reduction, by default `Average`.
        process_set: The ranks that take part.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.

    Returns:
        This rank's rows of the reduction. The first ranks get any rows that are left over.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    options = ReduceOptions(choose_op(op, None), prescale_factor, postscale_factor, process_set)
    return _compressed(differentiable.reducescatter, [tensor], name, options, compression)[0]


@rejects_on_failure("reducescatter")
def grouped_reducescatter(
    tensors: Sequence[torch.Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[torch.Tensor]:
    """Do `reducescatter` for several tensors, as one operation.

    Args:
        tensors: This rank's tensors, all on one device.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        compression: `Compression.fp16`, `.bf16`, or an object with `compress` and `decompress`.
        op: The reduction, by default `Average`.
        process_set: The ranks that take part.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.

    Returns:
        A list with the result for each tensor.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    options = ReduceOptions(choose_op(op, None), prescale_factor, postscale_factor, process_set)
    return _compressed(differentiable.reducescatter, as_group(tensors), name, options, compression)


@rejects_on_failure("allgather")
def allgather(
    tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> torch.Tensor:
    """Concatenate the ranks' tensors along axis 0, whose length may differ by rank.

    Args:
        tensor: This rank's tensor.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.

    Returns:
        The ranks' tensors, concatenated in rank order.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    return differentiable.allgather([tensor], name, process_set)[0]


@rejects_on_failure("allgather")
def grouped_allgather(
    tensors: Sequence[torch.Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    """Do `allgather` for several tensors, as one operation.

    Args:
        tensors: This rank's tensors, all on one device.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.

    Returns:
        A list with the result for each tensor.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    return differentiable.allgather(as_group(tensors), name, process_set)


@rejects_on_failure("broadcast")
def broadcast(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Send the root's tensor to every rank.

    Args:
        tensor: This rank's tensor.
        root_rank: The rank that sends, as a rank of the whole job.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.

    Returns:
        A copy of the root's tensor.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    return differentiable.broadcast(tensor, root_rank, name, process_set)


@rejects_on_failure("broadcast")
def broadcast_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Overwrite a tensor with the root's.

    Args:
        tensor: This rank's tensor.
        root_rank: The rank that sends, as a rank of the whole job.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.

    Returns:
        `tensor`, which now holds the root's values.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    return submission.broadcast([tensor], root_rank, name, process_set, in_place=True).tensors()[0]


@rejects_on_failure("alltoall")
def alltoall(
    tensor: torch.Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send some of a tensor's rows to each rank.

    Args:
        tensor: This rank's tensor.
        splits: How many rows go to each rank. By default they are divided evenly.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.

    Returns:
        The rows that were sent to this rank. With `splits`, a pair of those and the number of rows
        from each rank.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    result, received = differentiable.alltoall(tensor, splits, name, process_set)
    return result if splits is None else (result, received.int())


def _compressed(
    reduce: Callable[[list[torch.Tensor], str | None, ReduceOptions], list[torch.Tensor]],
    tensors: list[torch.Tensor],
    name: str | None,
    options: ReduceOptions,
    compression: Any,
) -> list[torch.Tensor]:
    if compression is Compression.none:
        return reduce(tensors, name, options)
    sent = Compressed(compression, tensors)
    return sent.decompress(reduce(sent.tensors, name, options))
