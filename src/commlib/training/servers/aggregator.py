"""What a server computes for each kind of command, and the state that it keeps."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from commlib import _core
from commlib.training.compression import Codec
from commlib.training.compression.codecs import Floats
from commlib.training.compression.method import Method
from commlib.training.compression.shards import encode
from commlib.training.device_ops import numpy_dtype
from commlib.training.servers import pieces
from commlib.training.servers.layout import ServerLayout
from commlib.training.servers.pieces import Piece

Array = NDArray[Any]


class PieceTask(NamedTuple):
    """One piece: what comes from each sender, and how to compute the reply to all."""

    size: int
    dtype: np.dtype[Any]
    combine: Callable[[Sequence[Array]], Array]


class Aggregator:
    """A method for each `Opcode`, which takes the command's arguments."""

    def __init__(self, layout: ServerLayout, rank: int, kernel: str) -> None:
        self.layout, self._rank, self._kernel = layout, rank, kernel
        # By tensor, and then by piece.
        self._residuals: dict[int, dict[Piece, Floats]] = {}
        self._weights: dict[str, dict[Piece, Array]] = {}
        self._lock = threading.Lock()

    def sum(self, count: int, dtype: str, op: str, local_op: str) -> Iterator[PieceTask]:
        sizes = [len(group) if local_op == "mean" else 1 for group in self.layout.local_groups]
        divisor = self.layout.workers if op == "mean" else 1
        combine = functools.partial(_total, sizes, divisor)
        return self._tasks(count, dtype, lambda _, parts: combine(parts))

    def sum_encoded(
        self,
        options: dict[str, Any],
        tensors: Sequence[tuple[int, int, int, int]],
        weight: float,
        released: Sequence[int],
    ) -> Iterator[PieceTask]:
        method = Method.from_arguments(options)
        for identity in released:
            self._residuals.pop(identity, None)

        def combine(
            identity: int,
            seed_parts: tuple[int, int],
            piece: Piece,
            codec: Codec,
            parts: Sequence[Array],
        ) -> Array:
            kept = self._residuals.setdefault(identity, {}) if method.error_feedback else {}
            total = kept.pop(piece) if piece in kept else np.zeros(piece.size, np.float32)
            for part in parts:
                codec.decode_into(total, part, weight=weight, add=True, kernel=self._kernel)
            encode(method, codec, (*seed_parts, piece.number, -1), total, parts[0], self._kernel)
            if _core.all_finite(total):
                kept[piece] = total
            return parts[0]

        for identity, count, step, position in tensors:
            for piece, codec in pieces.cut_encoded(method.codec, count, self.layout, position):
                if piece.server == self._rank:
                    each = functools.partial(combine, identity, (step, position), piece, codec)
                    yield PieceTask(codec.size(piece.size), np.dtype(np.uint8), each)

    def store(self, name: str, count: int, dtype: str) -> Iterator[PieceTask]:
        weights = self._weights[name] = {}
        return self._tasks(count, dtype, lambda piece, parts: weights.setdefault(piece, parts[0]))

    def add(self, name: str, count: int, dtype: str) -> Iterator[PieceTask]:
        def combine(piece: Piece, parts: Sequence[Array]) -> Array:
            with self._lock:
                newest = self._weights[name][piece]
                newest += parts[0]
                np.copyto(parts[0], newest)
            return parts[0]

        return self._tasks(count, dtype, combine)

    def _tasks(
        self, count: int, name: str, combine: Callable[[Piece, Sequence[Array]], Array]
    ) -> Iterator[PieceTask]:
        dtype = numpy_dtype(name)
        for piece in pieces.cut(count, count * dtype.itemsize, self.layout):
            if piece.server == self._rank:
                yield PieceTask(piece.size, dtype, functools.partial(combine, piece))


def _total(weights: Sequence[int], divisor: int, parts: Sequence[Array]) -> Array:
    """Sum in rank order, not in order of arrival. 16-bit floats are summed in float32."""
    dtype = parts[0].dtype
    wide = np.float32 if dtype.name in ("float16", "bfloat16") else dtype
    terms = (part.astype(wide, copy=False) for part in parts)
    total, *others = (x if n == 1 else x * n for x, n in zip(terms, weights, strict=True))
    for other in others:
        total += other
    if divisor != 1:
        reals = total.view(total.real.dtype)  # NumPy would round a complex quotient twice
        reals /= divisor
    return total.astype(dtype, copy=False)
