"""Handing tensors to the engine. Each function takes a group of them, and returns a Handle."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch

from commlib.torch.tensors import export, restore
from commlib.training import collectives
from commlib.training.device_ops import DeviceOps
from commlib.training.operation import Operation
from commlib.training.process_sets import ProcessSet
from commlib.training.reduction import ReduceOp

Tensors = Sequence[torch.Tensor]
Splits = Any  # None, or integers in a sequence, an array or a tensor


class Handle:
    """An operation that is under way, for `poll` and `synchronize`."""

    __slots__ = ("_make_result", "_outs", "operation")

    def __init__(self, operation: Operation[list[Any]], outs: Tensors | None = None) -> None:
        self.operation, self._outs = operation, outs
        self._make_result: Callable[[list[torch.Tensor]], Any] = list

    def tensors(self) -> list[torch.Tensor]:
        results = self.operation.wait()
        return list(map(restore, results) if self._outs is None else self._outs)

    def in_background(self, make_result: Callable[[list[torch.Tensor]], Any]) -> Self:
        """Run it while the caller computes. `make_result` turns its tensors into the result."""
        self._make_result = make_result
        self.operation.in_background()
        return self

    def result(self) -> Any:
        return self._make_result(self.tensors())


class ReduceOptions(NamedTuple):
    op: ReduceOp
    prescale: float
    postscale: float
    process_set: ProcessSet
    priority: int = 0


def allreduce(
    tensors: Tensors, name: str | None, options: ReduceOptions, in_place: bool = False
) -> Handle:
    views, device_ops = _export("allreduce", tensors, name, options.process_set, in_place)
    operation = collectives.allreduce(
        views,
        outs=views if in_place else None,
        priority=options.priority,
        name=name,
        op=options.op,
        prescale=options.prescale,
        postscale=options.postscale,
        process_set=options.process_set,
        device_ops=device_ops,
    )
    return Handle(operation, tensors if in_place else None)


def reducescatter(tensors: Tensors, name: str | None, options: ReduceOptions) -> Handle:
    views, device_ops = _export("reducescatter", tensors, name, options.process_set)
    operation = collectives.reducescatter(
        views,
        name=name,
        op=options.op,
        prescale=options.prescale,
        postscale=options.postscale,
        process_set=options.process_set,
        device_ops=device_ops,
    )
    return Handle(operation)


def allgather(tensors: Tensors, name: str | None, process_set: ProcessSet) -> Handle:
    views, device_ops = _export("allgather", tensors, name, process_set)
    return Handle(
        collectives.allgather(views, name=name, process_set=process_set, device_ops=device_ops)
    )


def broadcast(
    tensors: Tensors,
    root: int,
    name: str | None,
    process_set: ProcessSet,
    in_place: bool = False,
    names: Sequence[str] | None = None,
) -> Handle:
    views, device_ops = _export("broadcast", tensors, name, process_set, in_place)
    operation = collectives.broadcast(
        views,
        root,
        in_place=in_place,
        name=name,
        names=names,
        process_set=process_set,
        device_ops=device_ops,
    )
    return Handle(operation, tensors if in_place else None)


def alltoall(
    tensor: torch.Tensor, splits: Splits, name: str | None, process_set: ProcessSet
) -> Handle:
    """The handle's tensors are the result, and the number of rows that came from each rank."""
    with collectives.rejecting_on_failure("alltoall", name, process_set):
        (view,), device_ops = export([tensor], name)
        splits = None if splits is None else _integers(splits)
    return Handle(
        collectives.alltoall(
            view, splits, name=name, process_set=process_set, device_ops=device_ops
        )
    )


def _integers(splits: Splits) -> list[int]:
    try:
        return list(map(operator.index, splits.tolist() if torch.is_tensor(splits) else splits))
    except TypeError:
        raise ValueError(f"splits must be one integer for each rank, not {splits!r}") from None


def _export(
    kind: str, tensors: Tensors, name: str | None, process_set: ProcessSet, in_place: bool = False
) -> tuple[list[Any], DeviceOps]:
    # Not `rejecting_on_failure`, which would cost a small call a microsecond.
    try:
        return export(tensors, name, in_place)
    except (TypeError, ValueError) as error:
        collectives.reject(kind, name, process_set, error)
        raise
