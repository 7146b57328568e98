"""Telling whether two DataFrames have the same rows, in whatever order and partitions.

Checkpoints hold these sums, so a change here makes every stored run refuse to resume.
"""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from commlib.spark.common.arrays import Array

_BYTES_AT_A_TIME = 1 << 18


def checksum(columns: Sequence[pa.Array]) -> int:
    """Return the sum of the rows' 64-bit hashes. Those of a DataFrame's batches add up."""
    count = len(columns[0])
    step = max(1, count * _BYTES_AT_A_TIME // max(1, sum(each.nbytes for each in columns)))
    pieces = ([each.slice(start, step) for each in columns] for start in range(0, count, step))
    return total(int(_of_fields(piece, len(piece[0])).sum()) for piece in pieces)


def total(checksums: Iterable[int]) -> int:
    return sum(checksums) % 2**64


def _of_fields(fields: Iterable[pa.Array], count: int) -> Array:
    hashes = np.zeros(count, np.uint64)
    for field in fields:
        hashes = _mix(hashes + _of_column(field))
    return hashes


def _of_column(column: pa.Array) -> Array:
    present = column.drop_null()
    hashes = np.zeros(len(column), np.uint64)
    hashes[column.is_valid().to_numpy(zero_copy_only=False)] = _mix(_of_values(present))
    return hashes


def _of_values(values: pa.Array) -> Array:
    kind = values.type
    if pa.types.is_floating(kind):
        # As float32, because Spark's own sums, as of a scaler, vary in their last bits.
        with np.errstate(over="ignore"):
            floats = values.to_numpy().astype(np.float32)
        return np.asarray(floats.view(np.uint32), np.uint64)
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return np.asarray(values.cast(pa.int64()).to_numpy().view(np.uint64))
    if pa.types.is_struct(kind):
        return _of_fields(values.flatten(), len(values))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return _of_lists(_of_column(values.flatten()), values.value_lengths().to_numpy())
    texts = (x if isinstance(x, bytes) else str(x).encode() for x in values.to_pylist())
    return np.frombuffer(b"".join(hashlib.blake2b(x, digest_size=8).digest() for x in texts), "<u8")


def _of_lists(items: Array, lengths: Array) -> Array:
    ends = np.cumsum(lengths)
    positions = np.arange(len(items)) - np.repeat(ends - lengths, lengths)
    sums = np.zeros(len(items) + 1, np.uint64)
    np.cumsum(_mix(items + positions.astype(np.uint64)), out=sums[1:])
    return np.asarray(sums[ends] - sums[ends - lengths])


def _mix(words: Array) -> Array:
    """A step of SplitMix64, after which each bit depends on all."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ (words >> np.uint64(31)))
