"""What each codec does to an array, in plain NumPy. The tests and the benchmark compare to this."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlib.training.compression import Codec, Dithering, OneBit, RandomK, TopK

Array = NDArray[Any]
BLOCK = 512


def round_trip(codec: Codec, x: Array, seed: int = 0) -> Array:
    """Return what flat float32 values are after encoding and decoding."""
    if not np.isfinite(x).all():
        return np.full_like(x, np.nan)
    if isinstance(codec, TopK | RandomK):
        k = int(codec.k * x.size + 0.5) if codec.k < 1 else int(codec.k)
        k = min(max(k, 1), x.size)
        kept = _largest(x, k) if isinstance(codec, TopK) else _random(x.size, k, seed)
        result = np.zeros(x.size, np.float32)
        result[kept] = x[kept]
        return result
    if isinstance(codec, OneBit):
        blocks = _onebit(x, codec.scaled)
    else:
        blocks = _dithered(x, codec, seed) if isinstance(codec, Dithering) else _minmax(x)
    return blocks.reshape(-1)[: x.size]


def _blocks(x: Array, padding: float = 0) -> Array:
    if missing := -x.size % BLOCK:
        x = np.append(x, np.full(missing, padding, np.float32))
    return x.reshape(-1, BLOCK)


def _sums(blocks: Array) -> Array:
    """In the core's order, so that the bits can be compared."""
    sums: Array = blocks.reshape(-1, 32, 16).sum(axis=1).cumsum(axis=1)[:, -1:]
    return sums


def _scrambled(x: Array) -> Array:
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    x ^= x >> 16
    return x


def draws(count: int, seed: int) -> Array:
    steps = np.arange(count, dtype=np.uint32) * np.uint32(0x9E3779B9)
    return _scrambled(steps + _scrambled(np.array([seed], np.uint32)))


def _onebit(x: Array, scaled: bool) -> Array:
    blocks = _blocks(x)
    counts = np.minimum(BLOCK, x.size - np.arange(0, x.size, BLOCK)).astype(np.float32)
    scale = _sums(np.abs(blocks)) / counts[:, None] if scaled else np.float32(1)
    return np.where(blocks < 0, -scale, scale)


def _largest(x: Array, k: int) -> Array:
    magnitudes = np.abs(x)
    least = np.partition(magnitudes, -k)[-k]
    above, tied = np.flatnonzero(magnitudes > least), np.flatnonzero(magnitudes == least)
    return np.append(above, tied[: k - above.size])


def _random(count: int, k: int, seed: int) -> Array:
    starts = np.arange(k + 1) * count // k
    indices: Array = starts[:-1] + (draws(k, seed) * np.diff(starts) >> 32)
    return indices


def _dithered(x: Array, codec: Dithering, seed: int) -> Array:
    blocks = _blocks(x)
    norm = np.abs(blocks).max(axis=1, keepdims=True)
    if codec.norm == "l2":
        norm = norm * np.sqrt(_sums((blocks / np.where(norm > 0, norm, 1)) ** 2))
    fraction = np.abs(blocks) / np.where(norm > 0, norm, 1)
    chance = (draws(blocks.size, seed) >> 9).astype(np.float32).reshape(blocks.shape) / 2**23
    if codec.partition == "linear":
        level = fraction * codec.levels
        below = np.floor(level)
        rounded = (below + (chance < level - below)) / codec.levels
    else:
        lowest = np.float32(2.0 ** (1 - codec.levels))
        below = np.ldexp(np.float32(0.5), np.frexp(fraction)[1])
        rounded = np.where(
            fraction < lowest,
            lowest * (chance < fraction / lowest),
            np.where(fraction / below - 1 >= 1 - chance, 2 * below, below),
        )
    result: Array = np.copysign(rounded * norm, blocks)
    return result


def _minmax(x: Array) -> Array:
    blocks = _blocks(x, x[-1])
    low = blocks.min(axis=1, keepdims=True)
    spread = blocks.max(axis=1, keepdims=True) - low
    codes = np.floor((blocks - low) / np.where(spread > 0, spread, 1) * 255 + 0.5)
    result: Array = low + codes * (spread / 255)
    return result
