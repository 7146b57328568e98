"""The core's codecs, on NumPy arrays. They keep no state."""

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from commlib import _core
from commlib._util import checks

Floats = NDArray[np.float32]
Message = NDArray[np.uint8]

# As in commlib/codecs.h.
_ONEBIT, _TOPK, _RANDOMK, _DITHERING, _MINMAX = range(5)
_UNSCALED, _NATURAL, _L2 = 1, 2, 4
_LARGEST_SEED = (1 << 32) - 1

_native = functools.lru_cache(1024)(_core.Codec)


def check_real_floats(name: str, dtype: str) -> None:
    if dtype not in ("float16", "bfloat16", "float32", "float64"):
        raise TypeError(f"only real floats can be compressed, but {name} is {dtype}")


def as_floats(x: NDArray[Any]) -> Floats:
    """Return x flat and as float32, with no copy if it is so already."""
    with np.errstate(over="ignore"):
        flat = np.ascontiguousarray(x, np.float32).reshape(-1)
    return flat if flat.flags.aligned else flat.copy()


class Codec(ABC):
    """The base class of codecs, which turn an array into a smaller message and back.

    A codec keeps no state. Most work on blocks of 512 consecutive values.
    """

    name: ClassVar[str]
    is_biased: ClassVar[bool] = True
    # Whether all ranks should draw the same random numbers.
    shares_seed: ClassVar[bool] = False

    def size(self, count: int) -> int:
        """Return the size of a message, in bytes.

        Args:
            count: The number of values that it encodes.
        """
        return _native(*self._arguments(count), "auto").size(count)

    def encode(
        self, x: NDArray[Any], *, seed: int = 0, out: Message | None = None, kernel: str = "auto"
    ) -> Message:
        """Return the message for an array, as a uint8 array.

        Args:
            x: An array of real floats, of any shape.
            seed: The seed for a codec that draws random numbers, below 2**32.
            out: A uint8 array of `size(x.size)` bytes, to write the message to.
            kernel: The vector kernel, as in `commlib.init`. Every kernel gives the same bits.

        Raises:
            TypeError: `x` does not hold real floats.
            ValueError: `out` has another size or overlaps `x`, or `seed` or `kernel` is not valid.
        """
        x = np.asarray(x)
        if x.dtype != np.float32:
            check_real_floats("x", x.dtype.name)
        native = _native(*self._arguments(x.size), kernel)
        out = np.empty(native.size(x.size), np.uint8) if out is None else out
        native.encode(as_floats(x), out, checks.integer("seed", seed, 0, _LARGEST_SEED))
        return out

    def decode(self, message: Message, count: int, *, kernel: str = "auto") -> Floats:
        """Return a message's values, as a flat float32 array. All are NaN if any was not finite.

        Args:
            message: What `encode` returned.
            count: The number of values that were encoded.
            kernel: The vector kernel, as in `commlib.init`. Every kernel gives the same bits.

        Raises:
            ValueError: The message does not fit this codec and `count`.
        """
        out = np.empty(count, np.float32)
        self.decode_into(out, message, kernel=kernel)
        return out

    def decode_into(
        self,
        out: Floats,
        message: Message,
        *,
        weight: float = 1.0,
        add: bool = False,
        kernel: str = "auto",
    ) -> None:
        """Decode a message into an existing array.

        Args:
            out: A flat float32 array, with as many elements as were encoded.
            message: What `encode` returned.
            weight: A factor for the decoded values.
            add: Whether to add them to `out`, instead of overwriting it.
            kernel: The vector kernel, as in `commlib.init`. Every kernel gives the same bits.

        Raises:
            ValueError: The message does not fit this codec and the size of `out`.
        """
        _native(*self._arguments(out.size), kernel).decode(message, out, weight, add)

    def for_part(self, start: int, stop: int, count: int) -> Self:
        """Return the codec for a part of a tensor. A sparse codec divides its `k` among the parts.

        Args:
            start: The index of the part's first value.
            stop: The index after its last value.
            count: The number of values in the whole tensor.
        """
        return self

    @abstractmethod
    def _arguments(self, count: int) -> tuple[int, int, int]:
        """Return the C API's kind, flags and amount."""

    def _set(self, **checked: Any) -> None:
        vars(self).update(checked)  # the subclasses are frozen


@dataclass(frozen=True)
class OneBit(Codec):
    """Sends the sign of each value.

    Args:
        scaled: Whether a value decodes to its sign times its block's mean magnitude, or to ±1.
    """

    name = "onebit"
    scaled: bool = True

    def __post_init__(self) -> None:
        self._set(scaled=checks.boolean("scaled", self.scaled))

    def _arguments(self, count: int) -> tuple[int, int, int]:
        return _ONEBIT, 0 if self.scaled else _UNSCALED, 0


@dataclass(frozen=True)
class _Sparse(Codec):
    k: float

    def __post_init__(self) -> None:
        k = checks.number("k", self.k)
        if not (0 < k < 1 or (k >= 1 and k.is_integer())):
            raise ValueError(
                f"k must be a fraction between 0 and 1, or a whole number from 1, not {self.k}"
            )
        self._set(k=k if k < 1 else int(k))

    def kept(self, count: int) -> int:
        """Return how many values are sent.

        Args:
            count: The number of values in the tensor.
        """
        return max(1, min(count, math.floor(self.k * count + 0.5) if self.k < 1 else int(self.k)))

    def for_part(self, start: int, stop: int, count: int) -> Self:
        kept = self.kept(count)
        # At least one, or a part would never be sent.
        return replace(self, k=max(1, kept * stop // count - kept * start // count))


@dataclass(frozen=True)
class TopK(_Sparse):
    """Sends the `k` values of the largest magnitude, and their indices.

    Args:
        k: How many values of a tensor to send: a count, or a fraction if it is below 1.

    Raises:
        TypeError: `k` is not a number.
        ValueError: `k` is neither a fraction between 0 and 1 nor a whole number from 1.
    """

    name = "topk"

    def _arguments(self, count: int) -> tuple[int, int, int]:
        return _TOPK, 0, self.kept(count)


@dataclass(frozen=True)
class RandomK(_Sparse):
    """Cuts a tensor into `k` equal parts, and sends one random value of each.

    Args:
        k: How many values of a tensor to send: a count, or a fraction if it is below 1.

    Raises:
        TypeError: `k` is not a number.
        ValueError: `k` is neither a fraction between 0 and 1 nor a whole number from 1.
    """

    name = "randomk"
    shares_seed = True  # so that the ranks' sum is as sparse as each one's part

    def _arguments(self, count: int) -> tuple[int, int, int]:
        return _RANDOMK, 0, self.kept(count)


@dataclass(frozen=True)
class Dithering(Codec):
    """Rounds each magnitude at random, without bias, to a fraction of its block's norm.

    Args:
        levels: The number of magnitudes above zero, from 1 to 127.
        partition: "linear" for evenly spaced levels, or "natural" for powers of two.
        norm: The block's norm that is the highest level: "max" or "l2".

    Raises:
        TypeError: `levels` is not an integer.
        ValueError: An argument is out of range.
    """

    name = "dithering"
    is_biased = False
    levels: int
    partition: str = "linear"
    norm: str = "max"

    def __post_init__(self) -> None:
        self._set(
            levels=checks.integer("levels", self.levels, 1, 127),
            partition=checks.one_of("partition", self.partition, "linear", "natural"),
            norm=checks.one_of("norm", self.norm, "max", "l2"),
        )

    def _arguments(self, count: int) -> tuple[int, int, int]:
        flags = _NATURAL * (self.partition == "natural") | _L2 * (self.norm == "l2")
        return _DITHERING, flags, self.levels


@dataclass(frozen=True)
class MinMax(Codec):
    """Sends the nearest of 256 even steps between a block's least and greatest value."""

    name = "minmax"

    def _arguments(self, count: int) -> tuple[int, int, int]:
        return _MINMAX, 0, 0
