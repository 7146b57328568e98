"""Collectives that match by name.

Each returns an `Operation`: `wait` for it, or let it run `in_background`. An operation on tensors
takes a list of them, and its result is a list.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from commlib.communicator import Communicator
from commlib.training.device_ops import HOST, DeviceOps, Shape, Tensor, check_dtype
from commlib.training.negotiator import UNNAMED, Negotiator
from commlib.training.operation import Operation
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.reduction import ReduceOp, Reduction
from commlib.training.signatures import EVEN_ROWS, Signature, Spec, with_any_rows

Rows = Literal["hidden", "shown", "even"]

_OP_NAMES = {op: op.name for op in ReduceOp}


def choose_op(op: int | None, average: bool | None) -> ReduceOp:
    """Return the reduction for Horovod's two ways to name one, `op` and `average`."""
    if op is None:
        return ReduceOp.Average if average is None or average else ReduceOp.Sum
    if average is not None:
        raise ValueError("pass op or average, not both")
    if op not in _OP_NAMES:
        raise ValueError(f"op must be one of {', '.join(_OP_NAMES.values())}, not {op!r}")
    return op if type(op) is ReduceOp else ReduceOp(op)


def reject(kind: str, name: str | None, process_set: ProcessSet, error: BaseException) -> None:
    """Tell the other ranks of a bad argument, so that their call fails and does not wait."""
    if process_set.included():
        negotiator = process_set.negotiator()
        negotiator.reject(_key(negotiator, kind, name), error)


@contextmanager
def rejecting_on_failure(kind: str, name: str | None, process_set: ProcessSet) -> Iterator[None]:
    """`reject` the operation if the block raises, which is usually for a bad argument."""
    try:
        yield
    except BaseException as error:
        reject(kind, name, process_set, error)
        raise


def allreduce(
    tensors: Sequence[Tensor],
    *,
    name: str | None = None,
    op: ReduceOp = ReduceOp.Average,
    prescale: float = 1.0,
    postscale: float = 1.0,
    outs: Sequence[Tensor] | None = None,
    names: Sequence[str] | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    device_ops: DeviceOps = HOST,
) -> Operation[list[Tensor]]:
    """Reduce each tensor, into its entry of `outs` if given. `names` label the tensors.

    Sums and averages go through the parameter servers, if the process set has any.
    """
    negotiator = process_set.negotiator()
    factors = prescale, postscale
    reduction, signature = _prepare_reduction(
        negotiator, "allreduce", name, priority, op, factors, device_ops, tensors, names
    )
    specs = signature.specs
    if negotiator.servers:
        reduction = reduction._replace(servers=negotiator.servers)

    def body(comm: Communicator) -> list[Tensor]:
        if len(tensors) == 1:
            return [reduction.allreduce(comm, tensors[0], specs[0][1], outs[0] if outs else None)]
        destinations, threshold = outs or [None] * len(tensors), negotiator.options.fusion_threshold
        return reduction.allreduce_group(comm, tensors, specs, destinations, threshold)

    return negotiator.submit(signature, body, device_ops, [*tensors, *outs] if outs else tensors)


def reducescatter(
    tensors: Sequence[Tensor],
    *,
    name: str | None = None,
    op: ReduceOp = ReduceOp.Average,
    prescale: float = 1.0,
    postscale: float = 1.0,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    device_ops: DeviceOps = HOST,
) -> Operation[list[Tensor]]:
    negotiator = process_set.negotiator()
    if op == ReduceOp.Adasum:
        raise ValueError("reducescatter cannot use Adasum")
    reduction, signature = _prepare_reduction(
        negotiator, "reducescatter", name, priority, op, (prescale, postscale), device_ops, tensors
    )

    def body(comm: Communicator) -> list[Tensor]:
        pairs = zip(tensors, signature.specs, strict=True)
        return [reduction.reduce_scatter(comm, x, dtype) for x, (_, dtype, _) in pairs]

    return negotiator.submit(signature, body, device_ops, tensors)


def allgather(
    tensors: Sequence[Tensor],
    *,
    rows: Rows = "hidden",
    name: str | None = None,
    names: Sequence[str] | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    device_ops: DeviceOps = HOST,
) -> Operation[list[Tensor]]:
    """The ranks' numbers of rows may differ, unless one passes `rows="even"`.

    The others must then pass that or "shown", which announces the numbers too.
    """
    negotiator = process_set.negotiator()
    with rejecting_on_failure("allgather", name, process_set):
        specs = _specs(tensors, device_ops, names)
    specs = with_any_rows(specs) if rows == "hidden" else specs
    arguments = EVEN_ROWS if rows == "even" else ()
    signature = _signature(negotiator, "allgather", name, priority, device_ops, arguments, specs)
    return negotiator.submit(
        signature, lambda c: [c.allgather(x) for x in tensors], device_ops, tensors
    )


def broadcast(
    tensors: Sequence[Tensor],
    root: int,
    *,
    in_place: bool = False,
    name: str | None = None,
    names: Sequence[str] | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    device_ops: DeviceOps = HOST,
) -> Operation[list[Tensor]]:
    """`root` is a rank of the job, whatever the process set."""
    negotiator = process_set.negotiator()
    copies = device_ops.is_mutable and not in_place

    def body(comm: Communicator) -> list[Tensor]:
        index = process_set.index(root, "root_rank")
        return [comm.broadcast(device_ops.copy(x) if copies else x, root=index) for x in tensors]

    with rejecting_on_failure("broadcast", name, process_set):
        arguments, specs = (("root_rank", int(root)),), _specs(tensors, device_ops, names)
    signature = _signature(negotiator, "broadcast", name, priority, device_ops, arguments, specs)
    return negotiator.submit(signature, body, device_ops, tensors)


def alltoall(
    tensor: Tensor,
    splits: Sequence[int] | None = None,
    *,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    device_ops: DeviceOps = HOST,
) -> Operation[list[Tensor]]:
    """The result is the tensor, and a NumPy array of the rows that came from each rank."""
    negotiator = process_set.negotiator()
    with rejecting_on_failure("alltoall", name, process_set):
        specs = _specs([tensor], device_ops)

    def body(comm: Communicator) -> list[Tensor]:
        result = comm.alltoall(tensor, splits=splits)
        share, extra = divmod(specs[0][2][0] or 0, comm.size)
        sent = [share + (r < extra) for r in range(comm.size)] if splits is None else splits
        return [result, comm.alltoall(np.array(sent, np.int64))]

    signature = _signature(
        negotiator, "alltoall", name, priority, device_ops, (), with_any_rows(specs)
    )
    return negotiator.submit(signature, body, device_ops, [tensor])


def barrier(process_set: ProcessSet = global_process_set) -> Operation[None]:
    negotiator = process_set.negotiator()
    # Numbered separately, so that it completes while other operations are still unmatched.
    signature = Signature(negotiator.next_key("barrier"), 0, "barrier", "cpu", (), ())
    return negotiator.submit(signature, lambda _: None)


def join(ops_by_device: Mapping[str, DeviceOps] | None = None) -> Operation[int]:
    """Take part in the other ranks' allreduces until all have joined.

    The result is the last rank to join. If the others reduce on GPUs, `ops_by_device` must have
    this rank's `DeviceOps` for "cuda".
    """
    return global_process_set.negotiator().join(ops_by_device or {})


def broadcast_object(
    obj: Any, root: int, name: str | None, process_set: ProcessSet
) -> Operation[Any]:
    negotiator = process_set.negotiator()
    arguments = (("root_rank", int(root)),)
    return negotiator.submit(
        _signature(negotiator, "broadcast_object", name, 0, HOST, arguments, ()),
        lambda comm: comm.broadcast_object(obj, process_set.index(root, "root_rank")),
    )


def allgather_object(obj: Any, name: str | None, process_set: ProcessSet) -> Operation[list[Any]]:
    negotiator = process_set.negotiator()
    signature = _signature(negotiator, "allgather_object", name, 0, HOST, (), ())
    return negotiator.submit(signature, lambda comm: comm.allgather_object(obj))


def agree(
    name: str, specs: Sequence[Spec], process_set: ProcessSet = global_process_set
) -> Operation[None]:
    """Check that all ranks have tensors of these names, dtypes and shapes. No data moves."""
    negotiator = process_set.negotiator()
    signature = _signature(negotiator, "check", name, 0, HOST, (), tuple(specs))
    return negotiator.submit(signature, lambda _: None)


def buffer(
    name: str,
    members: Sequence[tuple[str, Shape]],
    dtype: str,
    *,
    process_set: ProcessSet = global_process_set,
    device_ops: DeviceOps = HOST,
) -> Operation[Tensor]:
    """Agree on the names and shapes in a bucket, and get a flat tensor of zeros for them.

    On the CPU the other ranks of the host map it, so that `allreduce` in place copies nothing.
    """
    negotiator = process_set.negotiator()
    specs = tuple((member, dtype, tuple(shape)) for member, shape in members)
    count = sum(math.prod(shape) for _, shape in members)

    def body(comm: Communicator) -> Tensor:
        if device_ops.device == "cpu":
            return comm.empty(count, dtype)
        return device_ops.zeros(count, dtype)

    return negotiator.submit(
        _signature(negotiator, "buffer", name, 0, device_ops, (), specs), body, device_ops
    )


def _specs(
    tensors: Sequence[Tensor], device_ops: DeviceOps, names: Sequence[str] | None = None
) -> tuple[Spec, ...]:
    specs = []
    for index, x in enumerate(tensors):
        dtype, shape = device_ops.describe(x)
        name = str(names[index]) if names else ""
        check_dtype(dtype, name)
        specs.append((name, dtype, shape))
    return tuple(specs)


def _signature(
    negotiator: Negotiator,
    kind: str,
    name: str | None,
    priority: int,
    device_ops: DeviceOps,
    arguments: tuple[tuple[str, Any], ...],
    specs: tuple[Spec, ...],
) -> Signature:
    priority = int(priority)  # first, so that a bad one does not use up a number
    return Signature(
        _key(negotiator, kind, name), priority, kind, device_ops.device, arguments, specs
    )


def _key(negotiator: Negotiator, kind: str, name: str | None) -> str:
    return named_key(kind, name) if name else negotiator.next_key(UNNAMED)


def named_key(kind: str, name: str) -> str:
    return f"{kind} {str(name)!r}"


def _prepare_reduction(
    negotiator: Negotiator,
    kind: str,
    name: str | None,
    priority: int,
    op: ReduceOp,
    factors: tuple[float, float],
    device_ops: DeviceOps,
    tensors: Sequence[Tensor],
    names: Sequence[str] | None = None,
) -> tuple[Reduction, Signature]:
    key = _key(negotiator, kind, name)
    try:
        prescale, postscale = float(factors[0]), float(factors[1])
        specs = _specs(tensors, device_ops, names)
        return _reduction_and_signature(
            key, int(priority), kind, op, prescale, postscale, device_ops, specs
        )
    except (TypeError, ValueError) as error:
        negotiator.reject(key, error)
        raise


# A training loop repeats its calls, and building these is a good part of a small one.
@functools.lru_cache(256)
def _reduction_and_signature(
    key: str,
    priority: int,
    kind: str,
    op: ReduceOp,
    prescale: float,
    postscale: float,
    device_ops: DeviceOps,
    specs: tuple[Spec, ...],
) -> tuple[Reduction, Signature]:
    reduction = Reduction(op, prescale, postscale, device_ops)
    reduction.check(specs)
    arguments = reduction_arguments(op, prescale, postscale)
    return reduction, Signature(key, priority, kind, device_ops.device, arguments, specs)


def reduction_arguments(
    op: ReduceOp, prescale: float, postscale: float
) -> tuple[tuple[str, Any], ...]:
    arguments: tuple[tuple[str, Any], ...] = (("op", _OP_NAMES[op]),)
    if prescale != 1 or postscale != 1:
        arguments += (("prescale_factor", prescale), ("postscale_factor", postscale))
    return arguments
