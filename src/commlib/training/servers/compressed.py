"""A worker's side of a compressed sum. The servers do what shards' owners otherwise do."""

import functools
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from commlib.training.compression.codecs import Floats
from commlib.training.compression.exchange import CompressedTensor, ServerSum
from commlib.training.compression.method import Method
from commlib.training.compression.residuals import TensorRecord
from commlib.training.compression.shards import encode
from commlib.training.servers import pieces
from commlib.training.servers.client import Chunk, ServerClient
from commlib.training.servers.protocol import Opcode, Tag


def server_sum(client: ServerClient | None) -> ServerSum | None:
    return functools.partial(_allreduce, client) if client else None


def _allreduce(
    client: ServerClient,
    method: Method,
    group: Sequence[CompressedTensor],
    weight: float,
    factor: float,
) -> None:
    """A host's workers sum first, so only the one that pushes has residuals."""
    results = [np.empty(each.values.size, np.float32) for each in group]
    with client.using(Tag.COLLECTIVE):
        totals = [
            client.local_comm.reduce(each.values) if client.local_comm else each.values
            for each in group
        ]
        if client.rank == 0:
            _send_command(client, method, group, weight)
        if client.pushes:
            chunks = (
                chunk
                for each, total, result in zip(group, totals, results, strict=True)
                if total is not None
                for chunk in _chunks(client, method, each._replace(values=total), factor, result)
            )
            client.stream(Tag.COLLECTIVE, chunks)
        if client.local_comm:
            for result in results:
                client.local_comm.broadcast(result)
    for each, result in zip(group, results, strict=True):
        plan = pieces.cut_encoded(method.codec, result.size, client.layout, each.position)
        if any(np.isnan(result[piece.start]) for piece, _ in plan):
            # The inputs were finite, so a sum has overflowed, and some residual may hold it.
            result.fill(np.nan)
            each.record.arrays.clear()
        each.out[...] = result.reshape(each.out.shape)


def _chunks(
    client: ServerClient, method: Method, each: CompressedTensor, factor: float, result: Floats
) -> Iterator[Chunk]:
    residual = each.record.residual() if method.error_feedback else None
    for piece, codec in pieces.cut_encoded(method.codec, result.size, client.layout, each.position):
        span = slice(piece.start, piece.stop)
        values = each.values[span]
        if residual is not None:
            values = np.add(residual[span], values, out=residual[span])
        message = np.empty(codec.size(piece.size), np.uint8)
        seed_parts = each.record.step, each.position, piece.number, client.rank
        encode(method, codec, seed_parts, values, message, client.kernel)
        unpack = functools.partial(
            codec.decode_into, result[span], message, weight=factor, kernel=client.kernel
        )
        yield Chunk(piece.server, message, message, unpack)


def _send_command(
    client: ServerClient, method: Method, group: Sequence[CompressedTensor], weight: float
) -> None:
    released = [client.released.popleft() for _ in range(len(client.released))]
    client.residuals.difference_update(released)
    tensors = [
        (_identify(client, each.record), each.values.size, each.record.step, each.position)
        for each in group
    ]
    command = Opcode.SUM_ENCODED, dict(method.arguments), tensors, weight, released
    client.send_command(client.layout.servers, Tag.COLLECTIVE, *command)


def _identify(client: ServerClient, record: TensorRecord) -> int:
    """The servers keep a tensor's residuals for as long as rank 0 keeps its own."""
    if id(record) not in client.residuals:
        client.residuals.add(id(record))
        weakref.finalize(record, client.released.append, id(record))
    return id(record)
