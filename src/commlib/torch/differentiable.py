"""The collectives in autograd's graph. Their gradients are scaled as Horovod scales them.

Each gradient is made of these same functions, so it can be differentiated again.
"""

from collections.abc import Callable
from typing import Any

import torch

from commlib.torch import submission
from commlib.torch.submission import ReduceOptions, Splits, Tensors
from commlib.training.process_sets import ProcessSet
from commlib.training.reduction import ReduceOp


def allreduce(tensors: Tensors, name: str | None, options: ReduceOptions) -> list[torch.Tensor]:
    results = submission.allreduce(tensors, name, options).tensors()
    if not _is_recorded(tensors):
        return results
    return _record(
        tensors, results, lambda grads: allreduce(grads, _gradient_name(name), _linear(options))
    )


def reducescatter(tensors: Tensors, name: str | None, options: ReduceOptions) -> list[torch.Tensor]:
    results = submission.reducescatter(tensors, name, options).tensors()
    if not _is_recorded(tensors):
        return results

    def backward(grads: Tensors) -> Tensors:
        factor = options.prescale * options.postscale
        if _linear(options).op == ReduceOp.Sum:
            factor *= options.process_set.negotiator().size
        return allgather(
            [grad * factor for grad in grads], _gradient_name(name), options.process_set
        )

    return _record(tensors, results, backward)


def allgather(tensors: Tensors, name: str | None, process_set: ProcessSet) -> list[torch.Tensor]:
    results = submission.allgather(tensors, name, process_set).tensors()
    if not _is_recorded(tensors):
        return results
    shapes = [tensor.shape for tensor in tensors]

    def backward(grads: Tensors) -> Tensors:
        rows = [shape[0] if shape else 1 for shape in shapes]
        mine = torch.tensor([rows], device="cpu")
        (gathered,) = allgather([mine], _gradient_name(name), process_set)
        starts = gathered[: process_set.rank()].sum(0).tolist()
        means = allreduce(grads, _gradient_name(name), _average_over(process_set))
        return [
            mean.narrow(0, start, count).reshape(shape)
            for mean, start, count, shape in zip(means, starts, rows, shapes, strict=True)
        ]

    return _record(tensors, results, backward)


def broadcast(
    tensor: torch.Tensor, root: int, name: str | None, process_set: ProcessSet
) -> torch.Tensor:
    results = submission.broadcast([tensor], root, name, process_set).tensors()
    if not _is_recorded([tensor]):
        return results[0]

    def backward(grads: Tensors) -> Tensors:
        (mean,) = allreduce(grads, _gradient_name(name), _average_over(process_set))
        is_root = process_set.index(root, "root_rank") == process_set.rank()
        # Not new zeros: every rank's graph must hold the allreduce, for a second derivative.
        return [mean.masked_fill(mean.new_full((), not is_root, dtype=torch.bool), 0)]

    return _record([tensor], results, backward)[0]


def alltoall(
    tensor: torch.Tensor, splits: Splits, name: str | None, process_set: ProcessSet
) -> tuple[torch.Tensor, torch.Tensor]:
    result, received = submission.alltoall(tensor, splits, name, process_set).tensors()
    if _is_recorded([tensor]):
        (result,) = _record(
            [tensor],
            [result],
            lambda grads: alltoall(grads[0], received, _gradient_name(name), process_set)[:1],
        )
    return result, received


def _is_recorded(tensors: Tensors) -> bool:
    for tensor in tensors:
        if tensor.requires_grad:
            return bool(torch.is_grad_enabled())
    return False


def _gradient_name(name: str | None) -> str | None:
    return f"gradient of {name}" if name else None


def _average_over(process_set: ProcessSet) -> ReduceOptions:
    return ReduceOptions(ReduceOp.Average, 1.0, 1.0, process_set)


def _linear(options: ReduceOptions) -> ReduceOptions:
    if options.op in (ReduceOp.Min, ReduceOp.Max, ReduceOp.Product):
        raise NotImplementedError(f"a reduction with {options.op.name} has no gradient: detach it")
    return options


def _record(
    inputs: Tensors, results: list[torch.Tensor], backward: Callable[[Tensors], Tensors]
) -> list[torch.Tensor]:
    return list(_Collective.apply(results, backward, *inputs))


class _Collective(torch.autograd.Function):  # type: ignore[misc]
    """Connects results that are already computed to their inputs, in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, results: Tensors, backward: Any, *_: torch.Tensor) -> Tensors:
        ctx.rule = backward
        # Detached, because autograd forbids changing a view that a function has returned.
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Tensors:
        return None, None, *ctx.rule(grads)
