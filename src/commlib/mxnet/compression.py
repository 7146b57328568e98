"""`Compression` for MXNet's arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from commlib.mxnet.arrays import Array, HostViews
from commlib.training.casting import Cast, Compressed
from commlib.training.casting import NoneCompressor as NoneCompressor
from commlib.training.compression import Lossy
from commlib.training.device_ops import numpy_dtype

# Here the base class changes nothing, and stored optimizers name it for `Compression.none`.
Compressor = NoneCompressor

_fp16 = Cast(np.float16)


class FP16Compressor(Compressor):
    """Sends float32 and float64 as float16."""

    compress, decompress = _fp16.compress, _fp16.decompress


class BF16Compressor(Compressor):
    """Sends float32 and float64 as bfloat16. NumPy casts them, since few builds of MXNet can."""


class Compression(Lossy):
    """The values for a `compression` argument. Its methods make the lossy compressors.

    Attributes:
        none: Sends tensors unchanged.
        fp16: Sends float32 and float64 as float16.
        bf16: Sends float32 and float64 as bfloat16, which has float32's range.
    """

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor


class CompressedViews:
    """Compressed NDArrays, as NumPy `arrays` to reduce in place before calling `write_back`."""

    def __init__(
        self, compression: Any, tensors: Sequence[Array], names: Sequence[str] = ()
    ) -> None:
        self._tensors, self._compressed = tensors, Compressed(compression, tensors)
        self._views = HostViews(self._compressed.tensors, writable=True, names=names)
        in_numpy = Cast(numpy_dtype("bfloat16") if compression is BF16Compressor else None)
        self.arrays = Compressed(in_numpy, self._views.arrays).tensors

    def write_back(self) -> None:
        """Decompress `arrays` into the original NDArrays."""
        for view, array in zip(self._views.arrays, self.arrays, strict=True):
            if array is not view:
                view[...] = array
        self._views.write_back()
        results = self._compressed.decompress(self._compressed.tensors)
        for tensor, result in zip(self._tensors, results, strict=True):
            if result is not tensor:
                result.copyto(tensor)
