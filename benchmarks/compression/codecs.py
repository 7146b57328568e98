"""Each codec beside its definition in NumPy, on one core."""

import functools
import timeit
from collections.abc import Callable

import numpy as np

from benchmarks.compression.definitions import round_trip
from commlib import _core
from commlib.training.compression import Codec, Dithering, MinMax, OneBit, RandomK, TopK
from commlib.training.compression.codecs import Floats

_CODECS = [
    OneBit(),
    TopK(0.01),
    RandomK(0.1),
    RandomK(0.01),
    Dithering(7),
    Dithering(7, "natural", "l2"),
    MinMax(),
]


def _measure(count: int = 1 << 20) -> None:
    x = np.random.default_rng(0).standard_normal(count, np.float32)
    print(f"Encoding and decoding {count} values: ms, and times faster than NumPy")
    print(f"{'':54}{'NumPy':>7}", *(f"{kernel:>14}" for kernel in _core.kernels()))
    for codec in _CODECS:
        plain = _best(functools.partial(round_trip, codec, x))
        ours = [_best(functools.partial(_round_trip, codec, x, k)) for k in _core.kernels()]
        print(f"{codec!r:54}{plain:7.2f}", *(f"{ms:7.3f} {plain / ms:5.1f}x" for ms in ours))


def _round_trip(codec: Codec, x: Floats, kernel: str) -> Floats:
    return codec.decode(codec.encode(x, kernel=kernel), x.size, kernel=kernel)


def _best(call: Callable[[], object]) -> float:
    return 1e3 * min(timeit.repeat(call, number=1, repeat=40))


if __name__ == "__main__":
    _measure()
