"""The object that `Compression.onebit()` and the other lossy compressors return."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from commlib._util import checks
from commlib.communicator import Communicator
from commlib.errors import MismatchError
from commlib.training.compression import exchange
from commlib.training.compression.codecs import (
    Codec,
    Dithering,
    MinMax,
    OneBit,
    RandomK,
    TopK,
    check_real_floats,
)
from commlib.training.compression.exchange import Array
from commlib.training.compression.method import Method
from commlib.training.compression.residuals import ResidualStore


class LossyCompressor:
    """A codec, with this rank's residuals and momentum for each named tensor.

    Make it once and keep it, since the residuals carry over from step to step.

    Args:
        codec: How to encode a tensor.
        error_feedback: Whether what a step leaves out, the residual, is added to the next step. By
            default it is on for a biased codec, which is any but `Dithering`.
        momentum: Nesterov momentum to apply before encoding, in place of the optimizer's own.
        min_bytes: A smaller tensor is sent uncompressed.
        seed: The seed for a codec that draws random numbers.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range.
    """

    def __init__(
        self,
        codec: Codec,
        *,
        error_feedback: bool | None = None,
        momentum: float = 0.0,
        min_bytes: int = 64 << 10,
        seed: int = 0,
    ) -> None:
        if error_feedback is None:
            error_feedback = getattr(codec, "is_biased", True)
        self.method = Method(codec, error_feedback, momentum, min_bytes, seed)
        self._store = ResidualStore()
        self._labels: dict[
            int, tuple[str, object]
        ] = {}  # keeps each alive, so that no id is reused

    def __repr__(self) -> str:
        return f"Compression.{self.method}"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may reach other ranks, so it has the options and none of the state."""
        return functools.partial(type(self), **self.method.fields), ()

    @property
    def has_state(self) -> bool:
        """Whether it has reduced any tensor, or has loaded the state of one."""
        return bool(self._store)

    def label(self, owner: object) -> str:
        """Return a stable name for an object, for use in the `names` of `grouped_allreduce`.

        Objects are numbered in the order in which they first appear. Their own names may be
        missing or repeated, and may differ in the next run.

        Args:
            owner: A variable or an optimizer. The compressor keeps it alive.
        """
        return self._labels.setdefault(id(owner), (str(len(self._labels)), owner))[0]

    def allreduce(
        self,
        comm: Communicator,
        x: Array,
        op: str = "mean",
        *,
        name: str = "tensor",
        out: Array | None = None,
    ) -> Array:
        """Return the approximate mean or sum of an array, with the same bits on all ranks.

        Args:
            comm: The ranks to reduce over.
            x: A NumPy array of real floats.
            op: "mean" or "sum".
            name: Identifies the tensor's residuals, which later calls with this name send.
            out: An array like `x` for the result. It may be `x`.

        Raises:
            TypeError: An array does not hold real floats.
            ValueError: Another argument is not valid.
            MismatchError: The ranks differ in compressor, shapes or `op`, or another rank passed a
                bad argument.
        """
        outs = None if out is None else [out]
        return self.grouped_allreduce(comm, [x], op, names=[name], outs=outs)[0]

    def grouped_allreduce(
        self,
        comm: Communicator,
        tensors: Sequence[Array],
        op: str = "mean",
        *,
        names: Sequence[str],
        outs: Sequence[Array] | None = None,
        factor: float = 1.0,
        server_sum: exchange.ServerSum | None = None,
    ) -> list[Array]:
        """Do `allreduce` for several arrays in one exchange.

        Args:
            comm: The ranks to reduce over.
            tensors: NumPy arrays of real floats.
            op: "mean" or "sum".
            names: A different name for each array, which identifies its residuals.
            outs: An array for each result. They may be `tensors`.
            factor: A factor for the results.
            server_sum: For the training engine, which passes it to sum on parameter servers.

        Returns:
            The results, in the order of `tensors`.

        Raises:
            TypeError: An array does not hold real floats.
            ValueError: Another argument is not valid.
            MismatchError: The ranks differ in compressor, shapes or `op`, or another rank passed a
                bad argument.
        """
        try:
            op, factor = checks.one_of("op", op, "mean", "sum"), float(factor)
            _check(tensors, names, outs)
        except (TypeError, ValueError) as error:
            # So that the other ranks' call fails, and does not match this rank's next one.
            with contextlib.suppress(MismatchError):
                exchange.agree(comm, f"a bad argument: {error}")
            raise
        outs = [np.empty(x.shape, x.dtype) for x in tensors] if outs is None else list(outs)
        pairs = zip(names, tensors, strict=True)
        records = [self._store.get(name, x.size, comm.rank, comm.size) for name, x in pairs]
        with np.errstate(over="ignore", invalid="ignore"):
            exchange.allreduce(comm, self.method, tensors, records, outs, op, factor, server_sum)
        return outs

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Return a copy of this rank's state, for `numpy.savez`. Call it between steps."""
        return self._store.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace this rank's state.

        Residuals that were saved by another rank, or in a job of another size, are dropped with a
        warning when they are next used.

        Args:
            state: What `state_dict` returned, or `numpy.load` of a file with it.

        Raises:
            ValueError: The state is damaged, or has another version. Nothing is changed.
        """
        self._store.load(state)

    def compress(self, tensor: Any) -> NoReturn:
        """Refuse to act as one of Horovod's compressors, whose results must be summable.

        Args:
            tensor: Ignored.

        Raises:
            TypeError: Always.
        """
        raise TypeError(
            f"Compression.{self.method.codec.name}() is for gradients that are averaged or summed: "
            "pass it to an optimizer, or call its own allreduce(comm, array)"
        )

    def decompress(self, tensor: Any, ctx: Any) -> NoReturn:
        """Refuse, as `compress` does.

        Args:
            tensor, ctx: Ignored.

        Raises:
            TypeError: Always.
        """
        self.compress(tensor)


def _check(tensors: Sequence[Array], names: Sequence[str], outs: Sequence[Array] | None) -> None:
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"names must be strings, not {names!r}")
    if not len(tensors) == len(names) == len(set(names)):
        raise ValueError(f"each of {len(tensors)} tensors needs a name of its own, not {names!r}")
    if outs is not None and len(outs) != len(tensors):
        raise ValueError(f"there are {len(tensors)} tensors, but {len(outs)} outs")
    for i, (name, x) in enumerate(zip(names, tensors, strict=True)):
        if not isinstance(x, np.ndarray | np.generic):
            raise TypeError(f"{name} must be a NumPy array, not {type(x).__name__}")
        check_real_floats(name, x.dtype.name)
        if outs is None:
            continue
        out = outs[i]
        if not isinstance(out, np.ndarray) or (out.shape, out.dtype) != (x.shape, x.dtype):
            raise ValueError(f"out must be a NumPy array with the shape and dtype of {name}")
        if not out.flags.writeable:
            raise ValueError(f"out is read-only, for {name}")


class _Options(TypedDict, total=False):
    error_feedback: bool | None
    momentum: float
    min_bytes: int
    seed: int


class Lossy:
    """Makes the lossy compressors. Every adapter's `Compression` inherits these methods."""

    @staticmethod
    def onebit(scaled: bool = True, **options: Unpack[_Options]) -> LossyCompressor:
        """Return a compressor that sends the sign of each value.

        Args:
            scaled: Whether to also send the mean magnitude of every 512 values.
            **options: `error_feedback`, `momentum`, `min_bytes` and `seed`, as for
                `LossyCompressor`.

        Raises:
            TypeError: An argument has the wrong type.
            ValueError: An argument is out of range.
        """
        return LossyCompressor(OneBit(scaled), **options)

    @staticmethod
    def topk(k: float, **options: Unpack[_Options]) -> LossyCompressor:
        """Return a compressor that sends each tensor's `k` values of the largest magnitude.

        Args:
            k: How many values of a tensor to send: a count, or a fraction if it is below 1.
            **options: `error_feedback`, `momentum`, `min_bytes` and `seed`, as for
                `LossyCompressor`.

        Raises:
            TypeError: An argument has the wrong type.
            ValueError: An argument is out of range.
        """
        return LossyCompressor(TopK(k), **options)

    @staticmethod
    def randomk(k: float, **options: Unpack[_Options]) -> LossyCompressor:
        """Return a compressor that sends `k` random values of each tensor, the same on all ranks.

        Args:
            k: How many values of a tensor to send: a count, or a fraction if it is below 1.
            **options: `error_feedback`, `momentum`, `min_bytes` and `seed`, as for
                `LossyCompressor`.

        Raises:
            TypeError: An argument has the wrong type.
            ValueError: An argument is out of range.
        """
        return LossyCompressor(RandomK(k), **options)

    @staticmethod
    def dithering(
        levels: int, partition: str = "linear", norm: str = "max", **options: Unpack[_Options]
    ) -> LossyCompressor:
        """Return a compressor that rounds each magnitude at random, without bias, to a few levels.

        Args:
            levels: The number of magnitudes above zero, from 1 to 127.
            partition: "linear" for evenly spaced levels, or "natural" for powers of two.
            norm: The block's norm that is the highest level: "max" or "l2".
            **options: `error_feedback`, `momentum`, `min_bytes` and `seed`, as for
                `LossyCompressor`.

        Raises:
            TypeError: An argument has the wrong type.
            ValueError: An argument is out of range.
        """
        return LossyCompressor(Dithering(levels, partition, norm), **options)

    @staticmethod
    def minmax(**options: Unpack[_Options]) -> LossyCompressor:
        """Return a compressor that sends one byte for each value.

        Args:
            **options: `error_feedback`, `momentum`, `min_bytes` and `seed`, as for
                `LossyCompressor`.

        Raises:
            TypeError: An argument has the wrong type.
            ValueError: An argument is out of range.
        """
        return LossyCompressor(MinMax(), **options)
