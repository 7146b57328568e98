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
    """Return the reduction of the ranks' tensors, which is their average unless `op` is given."""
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
    """Return this rank's rows of the reduction. The first ranks get those that are left over."""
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
    options = ReduceOptions(choose_op(op, None), prescale_factor, postscale_factor, process_set)
    return _compressed(differentiable.reducescatter, as_group(tensors), name, options, compression)


@rejects_on_failure("allgather")
def allgather(
    tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> torch.Tensor:
    """Return the ranks' tensors, joined along axis 0, whose length may differ by rank."""
    return differentiable.allgather([tensor], name, process_set)[0]


@rejects_on_failure("allgather")
def grouped_allgather(
    tensors: Sequence[torch.Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    return differentiable.allgather(as_group(tensors), name, process_set)


@rejects_on_failure("broadcast")
def broadcast(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Return a copy of the root's tensor. `root_rank` is a rank of the job."""
    return differentiable.broadcast(tensor, root_rank, name, process_set)


@rejects_on_failure("broadcast")
def broadcast_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    return submission.broadcast([tensor], root_rank, name, process_set, in_place=True).tensors()[0]


@rejects_on_failure("alltoall")
def alltoall(
    tensor: torch.Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[r]` rows to rank r, and return the rows that came here.

    With `splits`, return also how many came from each rank.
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
