"""`Compression` for the tensors of any of Keras's back ends."""

from typing import Any

import keras

from commlib.training.casting import Cast, Compressor, NoneCompressor
from commlib.training.compression import Lossy
from commlib.training.device_ops import Tensor


class _Cast(Cast):
    def name_of(self, dtype: Any) -> str:
        return str(keras.backend.standardize_dtype(dtype))

    def convert(self, tensor: Tensor, dtype: Any) -> Tensor:
        return keras.ops.cast(tensor, self.name_of(dtype))


_fp16, _bf16 = _Cast("float16"), _Cast("bfloat16")


class FP16Compressor(Compressor):
    """Sends float32 and float64 as float16."""

    compress, decompress = _fp16.compress, _fp16.decompress


class BF16Compressor(Compressor):
    """Sends float32 and float64 as bfloat16, which has float32's range."""

    compress, decompress = _bf16.compress, _bf16.decompress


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


# Stored pickles have the three under these names.
_Uncompressed, _Halved, _HalvedWithRange = NoneCompressor, FP16Compressor, BF16Compressor
