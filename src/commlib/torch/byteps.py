"""BytePS's `push_pull` for PyTorch, in its four forms."""

from operator import itemgetter
from typing import Any

import torch

from commlib.torch import differentiable
from commlib.torch.compression import Compression
from commlib.torch.submission import Handle, ReduceOptions
from commlib.torch.tensors import export
from commlib.training.casting import Compressed
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.push_pull import PushPull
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
    """Average or sum a tensor over the ranks, through the parameter servers if there are any.

    Args:
        tensor: This rank's tensor.
        average: True for the average, and False for the sum.
        name: Matches the call across ranks. A lossy compressor needs one, for its residuals.
        version: Has no effect.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        compression: Any `Compression`. Unless it is lossy, one from `declare` replaces it.
        process_set: The ranks that take part.

    Returns:
        A new tensor. It is differentiable, unless the compression is lossy.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    call = PushPull(name, average, priority, compression, process_set)
    if call.is_lossy:
        return _submit(call, tensor, in_place=False).tensors()[0]
    sent = Compressed(call.cast, [tensor])
    options = ReduceOptions(call.op, 1.0, 1.0, process_set, call.priority)
    return sent.decompress(differentiable.allreduce(sent.tensors, name, options))[0]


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
    """Do `push_pull` in place.

    Args:
        tensor: This rank's tensor.
        average: True for the average, and False for the sum.
        name: Matches the call across ranks. A lossy compressor needs one, for its residuals.
        version: Has no effect.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        compression: Any `Compression`. Unless it is lossy, one from `declare` replaces it.
        process_set: The ranks that take part.

    Returns:
        `tensor`, which now holds the result.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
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
    """Start `push_pull` in the background.

    Args:
        tensor: This rank's tensor.
        average: True for the average, and False for the sum.
        name: Matches the call across ranks. A lossy compressor needs one, for its residuals.
        version: Has no effect.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        compression: Any `Compression`. Unless it is lossy, one from `declare` replaces it.
        process_set: The ranks that take part.

    Returns:
        A handle for `poll` and `synchronize`.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """
    call = PushPull(name, average, priority, compression, process_set)
    return _start(call, tensor, in_place=False)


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
    """Start `push_pull_inplace` in the background. `byteps_push_pull` is another name for it.

    Args:
        tensor: This rank's tensor.
        average: True for the average, and False for the sum.
        name: Matches the call across ranks. A lossy compressor needs one, for its residuals.
        version: Has no effect.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        compression: Any `Compression`. Unless it is lossy, one from `declare` replaces it.
        process_set: The ranks that take part.

    Returns:
        A handle for `poll` and `synchronize`.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """
    call = PushPull(name, average, priority, compression, process_set)
    return _start(call, tensor, in_place=True)


byteps_push_pull = push_pull_async_inplace


def _start(call: PushPull, tensor: torch.Tensor, in_place: bool) -> Handle:
    if call.cast is Compression.none:
        return _submit(call, tensor, in_place).in_background(itemgetter(0))
    sent = Compressed(call.cast, [tensor])

    def make_result(results: list[torch.Tensor]) -> torch.Tensor:
        (result,) = sent.decompress(results)
        if not in_place:
            return result
        tensor.detach().copy_(result)
        return tensor

    return _submit(call, sent.tensors[0], in_place=False).in_background(make_result)


def _submit(call: PushPull, tensor: torch.Tensor, in_place: bool) -> Handle:
    views, device_ops = export([tensor], call.name, in_place)
    operation = call.submit(views, views if in_place else None, device_ops)
    return Handle(operation, [tensor] if in_place else None)
