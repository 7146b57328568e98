"""Each of PyTorch's collectives as calls of a `Communicator`.

Nothing here communicates, so a rank with a bad argument can still tell the others. PyTorch's
collectives count elements and ignore shapes, so tensors go as one row for each rank: the
communicator then reports ranks whose counts differ.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from commlib.torch_distributed import buffers, means
from commlib.torch_distributed.reductions import ReduceSpec
from commlib.torch_distributed.tensors import (
    alike,
    has_elements,
    one_for_each_rank,
    plain_view,
    sendable,
)

_FOLDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


class Step(NamedTuple):
    call: str
    arguments: dict[str, Any]
    finish: Callable[[Tensor], object] | None = None
    """Takes the call's result to where PyTorch wants it."""
    wait: Callable[[float], None] | None = None
    """Waits for what else must end with the call, until a deadline of `time.monotonic`."""


def all_reduce(tensor: Tensor, reduction: ReduceSpec, size: int) -> list[Step]:
    if tensor.is_sparse:
        return _sparse_all_reduce(tensor, reduction, size)
    x = plain_view(tensor)
    vector, copies = _as_vector(x)
    step = Step("allreduce", {"x": reduction.prepare(vector), "op": reduction.op, "out": vector})
    return _then_copy([_with_integer_mean(step, size)], copies)


def all_reduce_together(tensors: Sequence[Tensor], reduction: ReduceSpec, size: int) -> list[Step]:
    """As on Gloo, each of a rank's several tensors gets the reduction of all ranks' tensors."""
    if len(tensors) == 1:
        return all_reduce(tensors[0], reduction, size)
    xs = [x if x.is_sparse else plain_view(x) for x in alike(tensors)]
    total = functools.reduce(_FOLDS[reduction.op], xs)
    return _then_copy(all_reduce(total, reduction, size), [(x, total) for x in xs])


def reduce(tensor: Tensor, reduction: ReduceSpec, root: int, rank: int, size: int) -> list[Step]:
    x = plain_view(tensor)
    vector, copies = _as_vector(x)
    arguments = {"x": reduction.prepare(vector), "op": reduction.op, "root": root}
    step = Step("reduce", arguments | {"out": vector if rank == root else None})
    return _then_copy([_with_integer_mean(step, size)], copies if rank == root else [])


def reduce_scatter_single(out: Tensor, x: Tensor, reduction: ReduceSpec, size: int) -> list[Step]:
    out = plain_view(out)
    has_elements(x, "the input", size * out.numel())
    rows = reduction.prepare(plain_view(x)).reshape(size, out.numel())
    step = _into(out, (1, out.numel()), "reduce_scatter", x=rows, op=reduction.op)
    return [_with_integer_mean(step, size)]


def reduce_scatter(
    out: Tensor, parts: Sequence[Tensor], reduction: ReduceSpec, rank: int, size: int
) -> list[Step]:
    one_for_each_rank(parts, "input_list", size, out)
    has_elements(out, "the output", parts[rank].numel())
    if len({part.numel() for part in parts}) == 1:
        return reduce_scatter_single(out, _join(parts, plain_view), reduction, size)
    own, counts = plain_view(out), [part.numel() for part in parts]
    x = reduction.prepare(_join(parts, plain_view))
    step = _into(own, (own.numel(),), "reduce_scatter", x=x, op=reduction.op, splits=counts)
    return [_with_integer_mean(step, size)]


def broadcast(tensors: Sequence[Tensor], root: int, index: int, rank: int) -> list[Step]:
    """Each of a rank's tensors gets the one that the root has at `index`."""
    if not 0 <= index < len(tensors):
        raise ValueError(f"rootTensor is {index}, but the call has {len(tensors)} tensors")
    xs = [sendable(tensor) for tensor in alike(tensors)]
    x = xs.pop(index)
    vector, copies = _as_vector(x)
    copies = [*(copies if rank != root else []), *((other, x) for other in xs)]
    return _then_copy([Step("broadcast", {"x": vector, "root": root})], copies)


def all_gather_single(out: Tensor, x: Tensor, size: int) -> list[Step]:
    has_elements(out, "the output", size * x.numel())
    return [_into(sendable(out), (size, x.numel()), "allgather", x=_row(x))]


def all_gather(parts: Sequence[Tensor], x: Tensor, rank: int, size: int) -> list[Step]:
    one_for_each_rank(parts, "tensor_list", size, x)
    has_elements(parts[rank], f"tensor_list[{rank}]", x.numel())
    return [_into_list(parts, "allgather", x=sendable(x).reshape(-1))]


def all_gather_together(
    lists: Sequence[Sequence[Tensor]], xs: Sequence[Tensor], size: int
) -> list[Step]:
    """As on Gloo, each list gets all of rank 0's several tensors, then all of rank 1's."""
    if len(lists) != len(xs) or any(len(outs) != size * len(xs) for outs in lists):
        raise ValueError(f"{len(xs)} inputs need {len(xs)} lists of {size * len(xs)} outputs")
    alike([*xs, *(out for outs in lists for out in outs)])
    x = _join(xs, sendable)
    whole = buffers.new_empty(x, (size * len(xs), *xs[0].shape))
    copies = [pair for outs in lists for pair in zip(map(sendable, outs), whole, strict=True)]
    return _then_copy(all_gather_single(whole, x, size), copies)


def gather_single(out: Tensor, x: Tensor, root: int, rank: int, size: int) -> list[Step]:
    if rank == root:
        has_elements(out, "the output", size * x.numel())
    target = sendable(out) if rank == root else None
    return [_into(target, (size, x.numel()), "gather", x=_row(x), root=root)]


def gather(parts: Sequence[Tensor], x: Tensor, root: int, rank: int, size: int) -> list[Step]:
    arguments = {"x": sendable(x).reshape(-1), "root": root}
    if rank != root:
        return [Step("gather", arguments)]
    one_for_each_rank(parts, "gather_list", size, x)
    has_elements(parts[rank], f"gather_list[{rank}]", x.numel())
    return [_into_list(parts, "gather", **arguments)]


def scatter(out: Tensor, parts: Sequence[Tensor], root: int, rank: int, size: int) -> list[Step]:
    rows = None
    if rank == root:
        one_for_each_rank(parts, "scatter_list", size, out)
        for number, part in enumerate(parts):
            has_elements(part, f"scatter_list[{number}]", out.numel())
        rows = _join(parts, sendable).view(size, out.numel())
    return [_into(sendable(out), (1, out.numel()), "scatter", x=rows, root=root)]


def all_to_all_single(
    out: Tensor, x: Tensor, out_rows: Sequence[int], rows: Sequence[int], size: int
) -> list[Step]:
    sizes = {
        "out_splits": _counts(out, out_rows, "output", size),
        "splits": _counts(x, rows, "input", size),
    }
    return [_into(sendable(out), (out.numel(),), "alltoall", x=sendable(x).reshape(-1), **sizes)]


def all_to_all(outs: Sequence[Tensor], parts: Sequence[Tensor], size: int) -> list[Step]:
    if not parts:
        raise ValueError("input_tensor_list is empty")
    one_for_each_rank(parts, "input_tensor_list", size, parts[0])
    one_for_each_rank(outs, "output_tensor_list", size, parts[0])
    splits = [part.numel() for part in parts]
    return [_into_list(outs, "alltoall", x=_join(parts, sendable), splits=splits)]


def _as_vector(x: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """Return `x` with one axis, and any copy that takes a result there back to `x`."""
    if x.dim() == 1:
        return x, []
    if x.is_contiguous():
        return x.view(-1), []
    staged = buffers.new_empty(x, x.shape).copy_(x)
    return staged.view(-1), [(x, staged)]


def _then_copy(steps: list[Step], copies: Sequence[tuple[Tensor, Tensor]]) -> list[Step]:
    """Have the last step end by filling the first tensor of each pair from the second."""
    last = steps[-1]

    def finish(result: Tensor) -> None:
        if last.finish is not None:
            last.finish(result)
        for target, source in copies:
            target.copy_(source)

    return [*steps[:-1], last._replace(finish=finish)] if copies else steps


def _row(x: Tensor) -> Tensor:
    return sendable(x).reshape(1, x.numel())


def _join(parts: Sequence[Tensor], view: Callable[[Tensor], Tensor]) -> Tensor:
    vectors = [view(part).reshape(-1) for part in parts]
    return torch.cat(vectors, out=buffers.new_empty(vectors[0], [sum(map(len, vectors))]))


def _into(out: Tensor | None, shape: tuple[int, ...], call: str, **arguments: Any) -> Step:
    """Make a call whose result has `shape`, and belongs in `out`."""
    if out is None:
        return Step(call, arguments)
    if out.is_contiguous():
        return Step(call, arguments | {"out": out.view(shape)})
    staged = buffers.new_empty(out, shape)
    return Step(call, arguments | {"out": staged}, lambda _: out.copy_(staged.view(out.shape)))


def _into_list(outs: Sequence[Tensor], call: str, **arguments: Any) -> Step:
    """Make a call whose flat result is to be cut into `outs`."""
    targets = [sendable(out) for out in outs]
    counts = [target.numel() for target in targets]

    def finish(result: Tensor) -> None:
        for target, part in zip(targets, result.split(counts), strict=True):
            target.copy_(part.view(target.shape))

    flat = buffers.new_empty(targets[0], [sum(counts)])
    return Step(call, arguments | {"out": flat, "out_splits": counts}, finish)


def _with_integer_mean(step: Step, size: int) -> Step:
    """Truncate the mean of integers, which the communicator refuses. Lightning relies on one."""
    x = step.arguments["x"]
    out: Any = step.arguments.get("out")
    if step.arguments["op"] != "mean" or not means.is_integer(x.dtype):
        return step
    limbs = means.to_limbs(x)
    # All dtypes are sent as int64, so axes of length one tell them apart for the agreement check.
    marks = (1,) * (2 * x.itemsize.bit_length() - x.is_signed())

    def finish(sums: Tensor) -> None:
        out.copy_(means.from_limbs(sums.view(*out.shape, limbs.shape[-1]), x.dtype, size))
        if step.finish is not None:
            step.finish(out)

    terms = {"x": limbs.view(*limbs.shape, *marks), "op": "sum", "out": None}
    return Step(step.call, step.arguments | terms, None if out is None else finish)


def _counts(tensor: Tensor, rows: Sequence[int], name: str, size: int) -> list[int]:
    """Return the number of elements for each rank."""
    length = len(tensor) if tensor.dim() else 1
    if not len(rows):
        if length % size:
            raise ValueError(f"the {name} has {length} rows, which {size} ranks cannot share")
        rows = [length // size] * size
    if len(rows) != size or sum(rows) != length or min(rows) < 0:
        raise ValueError(
            f"{name}_split_sizes must divide {length} rows among {size} ranks, but is {list(rows)}"
        )
    return [int(count) * math.prod(tensor.shape[1:]) for count in rows]


def _sparse_all_reduce(tensor: Tensor, reduction: ReduceSpec, size: int) -> list[Step]:
    if reduction.op not in ("sum", "mean"):
        raise ValueError("a sparse tensor can only be summed or averaged")
    own = tensor.detach().coalesce()
    indices: list[Tensor] = []

    def finish(values: Tensor) -> None:
        if reduction.op == "mean":
            tensor.copy_(means.sparse_mean(indices[0].T, values, own.shape, size))
        else:
            total = torch.sparse_coo_tensor(indices[0].T, values, own.shape, check_invariants=True)
            tensor.copy_(total.coalesce())

    return [
        Step("allgather", {"x": own.indices().T}, indices.append),
        Step("allgather", {"x": reduction.prepare(own.values())}, finish),
    ]
