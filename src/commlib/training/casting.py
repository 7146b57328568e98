"""Horovod's compressors, which turn a tensor into another that the ranks can sum.

An adapter says only how its framework names a dtype and converts a tensor.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from commlib.training.device_ops import Tensor

FLOAT_BITS = {"float64": 64, "float32": 32, "float16": 16, "bfloat16": 16}


class Compressor:
    """The interface of a `compression` argument. Any object with these two methods will do."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        """Convert a tensor to the form in which it is reduced.

        Args:
            tensor: The tensor, which must not be changed.

        Returns:
            The tensor to reduce, and a context for `decompress`.
        """
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        """Convert a reduced tensor back.

        Args:
            tensor: The result of the reduction.
            ctx: The context that `compress` returned.

        Returns:
            A tensor with the shape and dtype of the original.
        """
        raise NotImplementedError


class NoneCompressor(Compressor):
    """Sends tensors unchanged. It is `Compression.none` in every adapter."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        return tensor


class Cast:
    """Sends real floats that are wider than `dtype` in that type, and all else unchanged.

    So float16 and bfloat16 are never cast to each other, which would lose range or digits and save
    nothing. A `dtype` of None changes nothing. This class serves arrays that have `astype`.
    """

    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype  # pickles hold this attribute

    def compress(self, tensor: Tensor) -> tuple[Tensor, Any]:
        if self._dtype is None or self._bits(tensor.dtype) <= self._bits(self._dtype):
            return tensor, None
        return self.convert(tensor, self._dtype), tensor.dtype

    def decompress(self, tensor: Tensor, ctx: Any) -> Tensor:
        return tensor if ctx is None else self.convert(tensor, ctx)

    def name_of(self, dtype: Any) -> str:
        """Return NumPy's name for one of the framework's dtypes."""
        return str(dtype.name if hasattr(dtype, "name") else np.dtype(dtype).name)

    def convert(self, tensor: Tensor, dtype: Any) -> Tensor:
        return tensor.astype(dtype)

    def _bits(self, dtype: Any) -> int:
        return FLOAT_BITS.get(self.name_of(dtype), 0)


class Compressed:
    """A group of tensors after `compress`, with what is needed to convert their results back."""

    def __init__(self, compression: Any, tensors: Iterable[Tensor]) -> None:
        pairs = [compression.compress(tensor) for tensor in tensors]
        self.tensors = [tensor for tensor, _ in pairs]
        self._contexts = [context for _, context in pairs]
        self._compression = compression

    def decompress(self, results: Iterable[Tensor]) -> list[Tensor]:
        pairs = zip(results, self._contexts, strict=True)
        return [self._compression.decompress(result, context) for result, context in pairs]
