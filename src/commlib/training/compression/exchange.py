"""The compressed allreduce of a group: each rank sums one shard, and sends the sum to all."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from commlib import _core
from commlib.communicator import Communicator
from commlib.errors import MismatchError
from commlib.training.compression.codecs import Floats, Message, as_floats
from commlib.training.compression.method import Method
from commlib.training.compression.residuals import TensorRecord
from commlib.training.compression.shards import ShardedTensor
from commlib.training.mismatch import disagreement

Array = NDArray[Any]


class CompressedTensor(NamedTuple):
    """A tensor that is large enough to be compressed."""

    record: TensorRecord
    position: int  # in its group
    values: Floats
    out: Array


# Sums on parameter servers instead. It takes each message's weight, and the result's factor.
ServerSum = Callable[[Method, Sequence[CompressedTensor], float, float], None]


def allreduce(
    comm: Communicator,
    method: Method,
    tensors: Sequence[Array],
    records: Sequence[TensorRecord],
    outs: Sequence[Array],
    op: str,
    factor: float,
    server_sum: ServerSum | None = None,
) -> None:
    """Store `factor` times each tensor's "sum" or "mean" in `outs`, which may be the tensors."""
    floats = [as_floats(x) for x in tensors]
    shapes = ", ".join(f"{x.dtype.name}{list(x.shape)}" for x in tensors)
    call = f"{method}: {factor} times the {op} of {shapes}"
    are_nonfinite = np.array([not _core.all_finite(x) for x in floats])
    # Seeds depend on the step, which a rank that has joined or lost its state takes from the rest.
    step = max((record.step for record in records), default=0)
    step, is_any_nonfinite = agree(comm, call, step, bool(are_nonfinite.any()))
    if is_any_nonfinite:
        comm.allreduce(are_nonfinite, "max", out=are_nonfinite)

    small: dict[bool, list[tuple[Array, Array]]] = {}
    large: list[CompressedTensor] = []
    for i, (x, values, record, out) in enumerate(zip(tensors, floats, records, outs, strict=True)):
        record.step, record.op = step + 1, op
        if method.momentum and not are_nonfinite[i]:
            values = _with_momentum(values, record, method.momentum)
        if x.nbytes < max(method.min_bytes, 1) or comm.size == 1:
            is_double = x.dtype.itemsize == 8 and not method.momentum
            small.setdefault(is_double, []).append((x if is_double else values, out))
        elif are_nonfinite[i]:
            out[...] = np.nan
        else:
            large.append(CompressedTensor(record, i, values, out))
    for pairs in small.values():
        _uncompressed(comm, pairs, op, factor)
    weight = 1 / comm.size if op == "mean" else 1
    if large and server_sum:
        server_sum(method, large, weight, factor)
    elif large:
        group = [
            (ShardedTensor(method, record, i, comm.kernel), x, out) for record, i, x, out in large
        ]
        _compressed(comm, group, weight, factor)


def agree(
    comm: Communicator, call: str, step: int = 0, is_nonfinite: bool = False
) -> tuple[int, bool]:
    """Check that all ranks make this `call`, before anything is changed.

    Return the highest of the ranks' steps, and whether any rank has values that are not finite.
    """
    digest = int.from_bytes(hashlib.blake2b(call.encode(), digest_size=7).digest(), "little")
    most = comm.allreduce(np.array([digest, -digest, step, is_nonfinite], np.int64), "max").tolist()
    if most[0] != -most[1]:
        calls = dict(enumerate(comm.allgather_object(call)))
        raise MismatchError(disagreement("a compressed allreduce", calls))
    return most[2], bool(most[3])


def _with_momentum(x: Floats, record: TensorRecord, momentum: float) -> Floats:
    """Nesterov's, as an optimizer would apply it to the mean."""
    velocity = record.momentum()
    velocity *= np.float32(momentum)
    velocity += x
    ahead = velocity * np.float32(momentum)
    ahead += x
    if not _core.all_finite(velocity):
        velocity.fill(0)
    return ahead


def _uncompressed(
    comm: Communicator, pairs: Sequence[tuple[Array, Array]], op: Any, factor: float
) -> None:
    flat = np.concatenate([x for x, _ in pairs], axis=None)
    comm.allreduce(flat, op, out=flat)
    if factor != 1:
        flat *= factor
    (parts,) = _split(flat, [[out.size for _, out in pairs]])
    for part, (_, out) in zip(parts, pairs, strict=True):
        out[...] = part.reshape(out.shape)


def _compressed(
    comm: Communicator,
    group: Sequence[tuple[ShardedTensor, Floats, Array]],
    weight: float,
    factor: float,
) -> None:
    # In every buffer, a rank's part holds one message for each tensor.
    sizes = [[each.shards[rank].bytes for each, _, _ in group] for rank in range(comm.size)]
    splits, mine = [sum(row) for row in sizes], sizes[comm.rank]

    buffer: Message = np.empty(sum(splits), np.uint8)
    by_owner = _split(buffer, sizes)
    for i, (sharded, values, _) in enumerate(group):
        sharded.send(values, [row[i] for row in by_owner])
    by_sender = _split(comm.alltoall(buffer, splits=splits), [mine] * comm.size)

    sums: Message = np.empty(sum(mine), np.uint8)
    for i, result in enumerate(_split(sums, [mine])[0]):
        group[i][0].combine([row[i] for row in by_sender], weight, result)
    comm.allgather(sums, out=buffer)

    for i, (sharded, _, out) in enumerate(group):
        is_direct = out.dtype == np.float32 and out.flags.c_contiguous and out.flags.aligned
        flat = out.reshape(-1) if is_direct else np.empty(out.size, np.float32)
        sharded.receive([row[i] for row in by_owner], factor, flat)
        if not is_direct:
            out[...] = flat.reshape(out.shape)


def _split(flat: Array, sizes: Sequence[Sequence[int]]) -> list[list[Array]]:
    """Return a table of consecutive views, which have these sizes."""
    ends = itertools.pairwise(itertools.accumulate(itertools.chain(*sizes), initial=0))
    return [[flat[slice(*next(ends))] for _ in row] for row in sizes]
