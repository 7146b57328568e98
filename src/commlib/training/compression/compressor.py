"""The object that `Compression.onebit()` and its like return."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from commlib.communicator import Communicator
from commlib.errors import MismatchError
from commlib.training.compression import checks, exchange
from commlib.training.compression.agreement import agree
from commlib.training.compression.codecs import Codec, Dithering, MinMax, OneBit, RandomK, TopK
from commlib.training.compression.exchange import Array
from commlib.training.compression.method import Method
from commlib.training.compression.residuals import ResidualStore


class LossyCompressor:
    """A codec, with this rank's residuals and momentum for each tensor that has had a name.

    `error_feedback` is on by default for a biased codec. `momentum` is Nesterov's, in place of the
    optimizer's own. A tensor of under `min_bytes` goes uncompressed.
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
        self._labels: dict[int, tuple[str, object]] = {}  # holds each, so that its id stays its own

    def __repr__(self) -> str:
        return f"Compression.{self.method}"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may reach other ranks, so it has the options and none of the state."""
        return functools.partial(type(self), **self.method.fields), ()

    @property
    def has_state(self) -> bool:
        return bool(self._store)

    def label(self, owner: object) -> str:
        """Number variables or optimizers as they first appear, for use in `names`.

        Their own names may be missing or repeated, and may differ in the next run.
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
        """Return about the "mean" or "sum" of x over the ranks, with the same bits on all.

        What is left out now is sent by later calls with this `name`.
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
        """Do `allreduce` for several arrays in one exchange, and multiply by `factor`."""
        try:
            op, factor = checks.one_of("op", op, "mean", "sum"), float(factor)
            _check(tensors, names, outs)
        except (TypeError, ValueError) as error:
            # So that the other ranks hear of it, and do not pair with this one's next call.
            with contextlib.suppress(MismatchError):
                agree(comm, f"a bad argument: {error}")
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
        """Take what this rank has saved. Residuals of another rank or size will be dropped."""
        self._store.load(state)

    def compress(self, tensor: Any) -> NoReturn:
        """Horovod's compressors return a tensor that can be summed, which a message cannot."""
        raise TypeError(
            f"Compression.{self.method.codec.name}() is for gradients that are averaged or summed: "
            "pass it to an optimizer, or call its own allreduce(comm, array)"
        )

    def decompress(self, tensor: Any, ctx: Any) -> NoReturn:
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
        checks.real_floats(name, x.dtype.name)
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
    """The part of `Compression` that all adapters share. `options` are `LossyCompressor`'s."""

    @staticmethod
    def onebit(scaled: bool = True, **options: Unpack[_Options]) -> LossyCompressor:
        """Send the signs, and if `scaled` the mean magnitude of every 512 values."""
        return LossyCompressor(OneBit(scaled), **options)

    @staticmethod
    def topk(k: float, **options: Unpack[_Options]) -> LossyCompressor:
        """Send the k largest values of each tensor. Below 1, k is a fraction."""
        return LossyCompressor(TopK(k), **options)

    @staticmethod
    def randomk(k: float, **options: Unpack[_Options]) -> LossyCompressor:
        """Send k random values of each tensor, the same on all ranks. Below 1, k is a fraction."""
        return LossyCompressor(RandomK(k), **options)

    @staticmethod
    def dithering(
        levels: int, partition: str = "linear", norm: str = "max", **options: Unpack[_Options]
    ) -> LossyCompressor:
        """Round at random to "linear" or "natural" fractions of the "max" or "l2" norm."""
        return LossyCompressor(Dithering(levels, partition, norm), **options)

    @staticmethod
    def minmax(**options: Unpack[_Options]) -> LossyCompressor:
        """Send a byte for each value."""
        return LossyCompressor(MinMax(), **options)
