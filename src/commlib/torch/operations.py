"""The blocking collectives, with Horovod's signatures.

Those whose names end in an underscore work in place, and the others are differentiable.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from commlib.torch import differentiable, submission
from commlib.torch.accelerator import current_accelerator_ops
from commlib.torch.compression import Compression
from commlib.torch.cuda import cuda_ops
from commlib.torch.submission import ReduceOptions, Splits
from commlib.torch.tensors import as_group
from commlib.training import collectives
from commlib.training.collectives import choose_op
from commlib.training.device_ops import DeviceOps
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.reduction import ReduceOp
from commlib.training.rejection import rejects_on_failure

__all__ = [
    "allgather", "allreduce", "allreduce_", "alltoall", "broadcast", "broadcast_",
    "grouped_allgather", "grouped_allreduce", "grouped_allreduce_", "grouped_reducescatter", "join",
    "reducescatter",
]  # fmt: skip

# Called on all ranks if one has missed an operation, with the last to join, which has missed none.
after_uneven_join: list[Callable[[int], None]] = []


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


def join(device: int = -1) -> int:
    """Add zeros to the others' allreduces until all ranks have joined, and return the last to join.

    Ranks that missed steps of a `DistributedOptimizer` then get its weights and state.
    `device` is this rank's GPU, if that is not the current one. It counts only if the others
    reduce tensors on GPUs.
    """
    ops_by_device: Mapping[str, DeviceOps] = {}
    if device_ops := current_accelerator_ops(device):
        ops_by_device = {device_ops.device: device_ops}
    elif device >= 0 or torch.cuda.is_initialized():
        ops_by_device = _LazyCudaOps(device if device >= 0 else torch.cuda.current_device())
    negotiator = global_process_set.negotiator()
    before = negotiator.uneven_joins
    last = collectives.join(ops_by_device).wait()
    if negotiator.uneven_joins != before:
        for callback in after_uneven_join:
            callback(last)
    return last


class _LazyCudaOps(Mapping[str, DeviceOps]):
    """A GPU's DeviceOps, which starts CUDA only if it is needed."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __getitem__(self, device: str) -> DeviceOps:
        if device != "cuda":
            raise KeyError(device)
        return cuda_ops(self._index)

    def __iter__(self) -> Iterator[str]:
        yield "cuda"

    def __len__(self) -> int:
        return 1


def _compressed(
    reduce: Callable[[list[torch.Tensor], str | None, ReduceOptions], list[torch.Tensor]],
    tensors: list[torch.Tensor],
    name: str | None,
    options: ReduceOptions,
    compression: Any,
) -> list[torch.Tensor]:
    if compression is Compression.none:
        return reduce(tensors, name, options)
    pairs = [compression.compress(tensor) for tensor in tensors]
    results = reduce([tensor for tensor, _ in pairs], name, options)
    return [compression.decompress(x, ctx) for x, (_, ctx) in zip(results, pairs, strict=True)]
