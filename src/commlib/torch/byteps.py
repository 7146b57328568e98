"""BytePS's `push_pull`, with its signatures. `version` has no effect there either.

Of the operations that are ready on all ranks, the one with the highest `priority` goes first.
"""

from operator import itemgetter
from typing import Any

import torch

from commlib.torch import submission
from commlib.torch.compression import Compression
from commlib.torch.differentiable import allreduce
from commlib.torch.submission import Handle, ReduceOptions
from commlib.torch.tensors import export
from commlib.training import byteps, lossy
from commlib.training.collectives import choose_op
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.rejection import rejects_on_failure


@rejects_on_failure("allreduce")
def push_pull(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Any = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Return the average or the sum over the ranks. It has a gradient, unless it is lossy."""
    options = _reducing(average, priority, compression, process_set)
    if byteps.lossy_for(name, compression):
        return _submit(tensor, name, options, compression, in_place=False).tensors()[0]
    sent, context = compression.compress(tensor)
    return compression.decompress(allreduce([sent], name, options)[0], context)


@rejects_on_failure("allreduce")
def push_pull_inplace(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Any = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    arguments = tensor, average, name, version, priority, compression, process_set
    return push_pull_async_inplace(*arguments).result()


@rejects_on_failure("allreduce")
def push_pull_async(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Any = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Return a handle for `poll` and `synchronize`."""
    options = _reducing(average, priority, compression, process_set)
    return _start(tensor, name, options, compression, in_place=False)


@rejects_on_failure("allreduce")
def push_pull_async_inplace(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Any = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    options = _reducing(average, priority, compression, process_set)
    return _start(tensor, name, options, compression, in_place=True)


byteps_push_pull = push_pull_async_inplace


def _reducing(
    average: bool, priority: int, compression: Any, process_set: ProcessSet
) -> ReduceOptions:
    op = choose_op(None, average)
    lossy.check(compression, op)
    return ReduceOptions(op, 1.0, 1.0, process_set, int(priority))


def _start(
    tensor: torch.Tensor, name: str | None, options: ReduceOptions, compression: Any, in_place: bool
) -> Handle:
    if compression is Compression.none or byteps.lossy_for(name, compression):
        return _submit(tensor, name, options, compression, in_place).in_background(itemgetter(0))
    sent, context = compression.compress(tensor)

    def make_result(results: list[torch.Tensor]) -> torch.Tensor:
        result = compression.decompress(results[0], context)
        if not in_place:
            return result
        tensor.detach().copy_(result)
        return tensor

    return submission.allreduce([sent], name, options).in_background(make_result)


def _submit(
    tensor: torch.Tensor, name: str | None, options: ReduceOptions, compression: Any, in_place: bool
) -> Handle:
    if not (compressor := byteps.lossy_for(name, compression)):
        return submission.allreduce([tensor], name, options, in_place)
    views, device_ops = export([tensor], name, in_place)
    operation = lossy.allreduce(
        views,
        outs=views if in_place else None,
        compressor=compressor,
        keys=[byteps.residual_key(name)],
        name=str(name),
        names=[""],
        op=options.op,
        priority=options.priority,
        process_set=options.process_set,
        device_ops=device_ops,
    )
    return Handle(operation, [tensor] if in_place else None)
