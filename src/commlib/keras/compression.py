"""Ways to make a tensor smaller for its journey, on any back end."""

from typing import Any

import keras

from commlib.training.compression import Lossy
from commlib.training.device_ops import Tensor


class _Uncompressed:
    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        return tensor if ctx is None else keras.ops.cast(tensor, ctx)


class _Halved(_Uncompressed):
    """Narrows float32 and float64. A 16-bit float would lose range or digits, and save nothing."""

    narrow = "float16"

    @classmethod
    def compress(cls, tensor: Tensor) -> tuple[Tensor, Any]:
        dtype = keras.backend.standardize_dtype(tensor.dtype)
        is_wide = dtype in ("float32", "float64")
        return (keras.ops.cast(tensor, cls.narrow), dtype) if is_wide else (tensor, None)


class _HalvedWithRange(_Halved):
    narrow = "bfloat16"


class Compression(Lossy):
    none = _Uncompressed
    fp16 = _Halved
    bf16 = _HalvedWithRange
