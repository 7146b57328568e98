"""The steps of a compressed allreduce for one tensor. Each rank owns, and sums, one shard."""

import functools
import itertools
import struct
import zlib
from typing import NamedTuple

import numpy as np

from commlib import _core
from commlib.training.compression.codecs import Codec, Floats, Message
from commlib.training.compression.method import Method
from commlib.training.compression.residuals import TensorRecord


class Shard(NamedTuple):
    values: slice
    codec: Codec
    bytes: int


@functools.lru_cache(4096)
def cut(codec: Codec, count: int, size: int) -> tuple[Shard, ...]:
    """Cut between blocks, so that more ranks add no padding. Some shards may be empty."""
    blocks = -(-count // _core.CODEC_BLOCK)
    ends = [min(count, blocks * rank // size * _core.CODEC_BLOCK) for rank in range(size + 1)]
    shards = []
    for start, stop in itertools.pairwise(ends):
        part = codec.for_part(start, stop, count)
        shards.append(Shard(slice(start, stop), part, part.size(stop - start)))
    return tuple(shards)


class ShardedTensor:
    def __init__(self, method: Method, record: TensorRecord, position: int, kernel: str) -> None:
        self.shards = cut(method.codec, record.count, record.size)
        self._method, self._record = method, record
        self._position, self._kernel = position, kernel

    def send(self, x: Floats, messages: list[Message]) -> None:
        """Encode each shard into the message for its owner."""
        residual = self._record.residual() if self._method.error_feedback else None
        for owner, (shard, message) in enumerate(zip(self.shards, messages, strict=True)):
            values = x[shard.values]
            if residual is not None:
                values = np.add(residual[shard.values], values, out=residual[shard.values])
            self._encode(owner, self._record.rank, values, message)

    def combine(self, messages: list[Message], weight: float, result: Message) -> None:
        """Add up the ranks' messages for this rank's shard, and encode the sum."""
        record = self._record
        shard = self.shards[record.rank]
        record.owned_from, count = shard.values.start, shard.values.stop - shard.values.start
        total = record.owned(count) if self._method.error_feedback else np.zeros(count, np.float32)
        for message in messages:
            shard.codec.decode_into(total, message, weight=weight, add=True, kernel=self._kernel)
        self._encode(record.rank, -1, total, result)

    def receive(self, messages: list[Message], weight: float, out: Floats) -> None:
        """Decode the owners' sums. An owner decodes its own too, to get the same bits."""
        is_finite = True
        for shard, message in zip(self.shards, messages, strict=True):
            values = out[shard.values]
            shard.codec.decode_into(values, message, weight=weight, kernel=self._kernel)
            is_finite = is_finite and not (values.size and np.isnan(values[0]))
        if not is_finite:
            # The inputs were finite, so a sum has overflowed, and some residual holds it.
            out.fill(np.nan)
            self._record.arrays.clear()

    def _encode(self, owner: int, sender: int, values: Floats, message: Message) -> None:
        seed_parts = self._record.step, self._position, owner, sender
        encode(self._method, self.shards[owner].codec, seed_parts, values, message, self._kernel)


def encode(
    method: Method,
    codec: Codec,
    seed_parts: tuple[int, int, int, int],
    values: Floats,
    message: Message,
    kernel: str,
) -> None:
    """Encode `values` into `message`. With error feedback, leave the residual in `values`.

    `seed_parts` are the step, the tensor's position, the part's number and the sender.
    """
    *what, sender = seed_parts
    seed = struct.pack("<5q", method.seed, *what, 0 if codec.shares_seed else sender)
    codec.encode(values, seed=zlib.crc32(seed), out=message, kernel=kernel)
    if method.error_feedback:
        codec.decode_into(values, message, weight=-1, add=True, kernel=kernel)
