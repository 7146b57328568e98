"""Collectives that match by name. Each returns an Operation: `wait` for it, or let it run
`in_background`. An operation on tensors takes a group of them, and its result is a list.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from commlib.communicator import Communicator
from commlib.training.channel import Channel
from commlib.training.forks import keep_from_children
from commlib.training.operation import Operation
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.reduction import ReduceOp, Reduction
from commlib.training.signatures import Signature, Spec
from commlib.training.spaces import HOST, Shape, Space, Tensor, check_dtype

_OP_NAMES = {op: op.name for op in ReduceOp}


def choose_op(op: int | None, average: bool | None) -> ReduceOp:
    """Settle Horovod's two ways to ask for a reduction."""
    if op is None:
        return ReduceOp.Average if average is None or average else ReduceOp.Sum
    if average is not None:
        raise ValueError("pass op or average, not both")
    if op not in _OP_NAMES:
        raise ValueError(f"op must be one of {', '.join(_OP_NAMES.values())}, not {op!r}")
    return op if type(op) is ReduceOp else ReduceOp(op)


def refuse(kind: str, name: str | None, process_set: ProcessSet, error: BaseException) -> None:
    """Take the turn of an operation with a bad argument, so that the ranks stay in step."""
    if process_set.included():
        channel = process_set.channel()
        channel.refuse(_key(channel, kind, name), error)


@contextmanager
def checking(kind: str, name: str | None, process_set: ProcessSet) -> Iterator[None]:
    """`refuse` the operation if the block fails, as a rule on a bad argument."""
    try:
        yield
    except BaseException as error:
        refuse(kind, name, process_set, error)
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
    space: Space = HOST,
) -> Operation[list[Tensor]]:
    """Reduce each tensor, into its entry of `outs` if given. `names` are those in the group.

    Sums and averages go through the parameter servers, if the process set has any.
    """
    channel = process_set.channel()
    factors = prescale, postscale
    reduction, signature = _reducing(
        channel, "allreduce", name, priority, op, factors, space, tensors, names
    )
    specs = signature.specs
    if channel.servers:
        reduction = reduction._replace(servers=channel.servers)

    def body(comm: Communicator) -> list[Tensor]:
        if len(tensors) == 1:
            return [reduction.allreduce(comm, tensors[0], specs[0][1], outs[0] if outs else None)]
        places, threshold = outs or [None] * len(tensors), channel.options.fusion_threshold
        return reduction.allreduce_group(comm, tensors, specs, places, threshold)

    return channel.submit(signature, body, space, [*tensors, *outs] if outs else tensors)


def reducescatter(
    tensors: Sequence[Tensor],
    *,
    name: str | None = None,
    op: ReduceOp = ReduceOp.Average,
    prescale: float = 1.0,
    postscale: float = 1.0,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    space: Space = HOST,
) -> Operation[list[Tensor]]:
    channel = process_set.channel()
    if op == ReduceOp.Adasum:
        raise ValueError("reducescatter cannot use Adasum")
    reduction, signature = _reducing(
        channel, "reducescatter", name, priority, op, (prescale, postscale), space, tensors
    )

    def body(comm: Communicator) -> list[Tensor]:
        pairs = zip(tensors, signature.specs, strict=True)
        return [reduction.reduce_scatter(comm, x, dtype) for x, (_, dtype, _) in pairs]

    return channel.submit(signature, body, space, tensors)


def allgather(
    tensors: Sequence[Tensor],
    *,
    name: str | None = None,
    names: Sequence[str] | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    space: Space = HOST,
) -> Operation[list[Tensor]]:
    channel = process_set.channel()
    with checking("allgather", name, process_set):
        specs = _with_any_rows(_specs(tensors, space, names))
    signature = _signature(channel, "allgather", name, priority, space, (), specs)
    return channel.submit(signature, lambda c: [c.allgather(x) for x in tensors], space, tensors)


def broadcast(
    tensors: Sequence[Tensor],
    root: int,
    *,
    in_place: bool = False,
    name: str | None = None,
    names: Sequence[str] | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    space: Space = HOST,
) -> Operation[list[Tensor]]:
    """`root` is a rank of the job, whatever the process set."""
    channel = process_set.channel()
    copies = space.is_mutable and not in_place

    def body(comm: Communicator) -> list[Tensor]:
        index = process_set.index(root, "root_rank")
        return [comm.broadcast(space.copy(x) if copies else x, root=index) for x in tensors]

    with checking("broadcast", name, process_set):
        arguments, specs = (("root_rank", int(root)),), _specs(tensors, space, names)
    signature = _signature(channel, "broadcast", name, priority, space, arguments, specs)
    return channel.submit(signature, body, space, tensors)


def alltoall(
    tensor: Tensor,
    splits: Sequence[int] | None = None,
    *,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    space: Space = HOST,
) -> Operation[list[Tensor]]:
    """The result is the tensor, and a NumPy array of the rows that came from each rank."""
    channel = process_set.channel()
    with checking("alltoall", name, process_set):
        specs = _specs([tensor], space)

    def body(comm: Communicator) -> list[Tensor]:
        result = comm.alltoall(tensor, splits=splits)
        share, extra = divmod(specs[0][2][0] or 0, comm.size)
        sent = [share + (r < extra) for r in range(comm.size)] if splits is None else splits
        return [result, comm.alltoall(np.array(sent, np.int64))]

    signature = _signature(channel, "alltoall", name, priority, space, (), _with_any_rows(specs))
    return channel.submit(signature, body, space, [tensor])


def barrier(process_set: ProcessSet = global_process_set) -> Operation[None]:
    channel = process_set.channel()
    # A series of its own, so that it completes while other operations are still unmatched.
    signature = Signature(channel.next_key("barrier"), 0, "barrier", "cpu", (), ())
    return channel.submit(signature, lambda _: None)


def join(spaces: Mapping[str, Space] | None = None) -> Operation[int]:
    """Stand in for the others' allreduces until all have joined. The result is the last to join.

    `spaces` has this rank's Space for "cuda", if the others reduce on GPUs.
    """
    return global_process_set.channel().join(spaces or {})


def broadcast_object(
    obj: Any, root: int, name: str | None, process_set: ProcessSet
) -> Operation[Any]:
    channel = process_set.channel()
    arguments = (("root_rank", int(root)),)
    return channel.submit(
        _signature(channel, "broadcast_object", name, 0, HOST, arguments, ()),
        lambda comm: comm.broadcast_object(obj, process_set.index(root, "root_rank")),
    )


def allgather_object(obj: Any, name: str | None, process_set: ProcessSet) -> Operation[list[Any]]:
    channel = process_set.channel()
    signature = _signature(channel, "allgather_object", name, 0, HOST, (), ())
    return channel.submit(signature, lambda comm: comm.allgather_object(obj))


def agree(
    name: str, specs: Sequence[Spec], process_set: ProcessSet = global_process_set
) -> Operation[None]:
    """Check that all ranks have tensors of these names, dtypes and shapes. No data moves."""
    channel = process_set.channel()
    signature = _signature(channel, "check", name, 0, HOST, (), tuple(specs))
    return channel.submit(signature, lambda _: None)


def buffer(
    name: str,
    members: Sequence[tuple[str, Shape]],
    dtype: str,
    *,
    process_set: ProcessSet = global_process_set,
    space: Space = HOST,
) -> Operation[Tensor]:
    """Agree on the names and shapes in a bucket, and get a flat tensor of zeros for them.

    On the CPU the ranks of a host share it, so that `allreduce` in place copies nothing.
    """
    channel = process_set.channel()
    specs = tuple((member, dtype, tuple(shape)) for member, shape in members)
    count = sum(math.prod(shape) for _, shape in members)

    def body(comm: Communicator) -> Tensor:
        if space.device == "cpu":
            return keep_from_children(comm.empty(count, dtype))  # fresh pages, which are zeros
        return space.zeros(count, dtype)

    return channel.submit(_signature(channel, "buffer", name, 0, space, (), specs), body, space)


def _specs(
    tensors: Sequence[Tensor], space: Space, names: Sequence[str] | None = None
) -> tuple[Spec, ...]:
    specs = []
    for index, x in enumerate(tensors):
        dtype, shape = space.describe(x)
        name = str(names[index]) if names else ""
        check_dtype(dtype, name)
        specs.append((name, dtype, shape))
    return tuple(specs)


def _with_any_rows(specs: Sequence[Spec]) -> tuple[Spec, ...]:
    return tuple((name, dtype, (None, *shape[1:])) for name, dtype, shape in specs)


def _signature(
    channel: Channel,
    kind: str,
    name: str | None,
    priority: int,
    space: Space,
    arguments: tuple[tuple[str, Any], ...],
    specs: tuple[Spec, ...],
) -> Signature:
    priority = int(priority)  # first, so that a bad one does not use up a number
    return Signature(_key(channel, kind, name), priority, kind, space.device, arguments, specs)


def _key(channel: Channel, kind: str, name: str | None) -> str:
    return f"{kind} {str(name)!r}" if name else channel.next_key("unnamed operation")


def _reducing(
    channel: Channel,
    kind: str,
    name: str | None,
    priority: int,
    op: ReduceOp,
    factors: tuple[float, float],
    space: Space,
    tensors: Sequence[Tensor],
    names: Sequence[str] | None = None,
) -> tuple[Reduction, Signature]:
    key = _key(channel, kind, name)
    try:
        prescale, postscale = float(factors[0]), float(factors[1])
        specs = _specs(tensors, space, names)
        return _described(key, int(priority), kind, op, prescale, postscale, space, specs)
    except (TypeError, ValueError) as error:
        channel.refuse(key, error)
        raise


# A training loop repeats its calls, and building these is a good part of a small one.
@functools.lru_cache(256)
def _described(
    key: str,
    priority: int,
    kind: str,
    op: ReduceOp,
    prescale: float,
    postscale: float,
    space: Space,
    specs: tuple[Spec, ...],
) -> tuple[Reduction, Signature]:
    reduction = Reduction(op, prescale, postscale, space)
    reduction.check(specs)
    arguments: tuple[tuple[str, Any], ...] = (("op", _OP_NAMES[op]),)
    if prescale != 1 or postscale != 1:
        arguments += (("prescale_factor", prescale), ("postscale_factor", postscale))
    return reduction, Signature(key, priority, kind, space.device, arguments, specs)
