"""The numbers that the benchmarks move and sum. None is zero, so a gap in a result shows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A prime, so that a misplaced chunk does not land on a copy of itself.
_PERIOD = 8191


class Values:
    """Inputs of one dtype whose sums over `ranks` ranks are exact, or at least finite."""

    def __init__(self, dtype: str, ranks: int) -> None:
        self.dtype, exact, self.seed, largest = _limits(dtype)
        # Every partial sum is then exact, so the order of summing does not matter.
        self._top = max(1, min(exact // ranks, 1000))
        #: How often an array of `seed` can be summed in place: each sum multiplies it by `ranks`.
        #: Zeros would last for ever, but some processors move them faster than other data.
        self.headroom = max(
            1, int((math.log2(largest) - math.log2(self.seed) - 1) / math.log2(max(ranks, 2)))
        )

    def fill(self, block: NDArray[Any], origin: tuple[int, int], generation: int) -> None:
        """Write the input that is `origin`: a rank, and the number of a block of that rank."""
        for part, pattern in self._tiles(block, [origin], generation):
            part[...] = pattern

    def constant(self, rank: int) -> int:
        """Return a number for all of a rank's input, where writing it must be cheap."""
        return rank % self._top + 1

    def count_wrong(
        self, block: NDArray[Any], origins: Sequence[tuple[int, int]], generation: int
    ) -> int:
        """Return how many elements differ from the sum of the inputs that are `origins`."""
        tiles = self._tiles(block, origins, generation)
        return sum(int(np.count_nonzero(part != pattern)) for part, pattern in tiles)

    def _tiles(
        self, block: NDArray[Any], origins: Sequence[tuple[int, int]], generation: int
    ) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """Pair the parts of `block` with a pattern that broadcasts to them, to save a copy."""
        period = max(1, min(block.size, _PERIOD))
        draws = (np.random.default_rng([generation, *origin]) for origin in origins)
        terms = [draw.integers(1, self._top, period, endpoint=True) for draw in draws]
        pattern = np.sum(terms, axis=0).astype(self.dtype)
        whole = block.size - block.size % period
        rest = block[whole:]
        return [(block[:whole].reshape(-1, period), pattern), (rest, pattern[: rest.size])]


def _limits(name: str) -> tuple[np.dtype[Any], int, float, float]:
    """Return a dtype, its largest exact integer, and its least and greatest normal numbers."""
    if name.startswith("int"):
        largest = np.iinfo(name).max
        return np.dtype(name), largest, 1, largest
    if name == "bfloat16":
        import ml_dtypes

        info = ml_dtypes.finfo(ml_dtypes.bfloat16)
    else:
        info = np.finfo(name)
    return np.dtype(info.dtype), 2 ** (info.nmant + 1), float(info.tiny), float(info.max)
