"""Ways to make a tensor smaller for its journey."""

from typing import Any, Protocol

import tensorflow as tf

from commlib.training.compression import Lossy
from commlib.training.device_ops import Tensor


class Compressor(Protocol):
    def compress(self, tensor: Tensor) -> tuple[Tensor, Any]:
        """Return the tensor to send, and what `decompress` needs."""

    def decompress(self, tensor: Tensor, ctx: Any) -> Tensor: ...


class _Cast:
    """Narrows float32 and float64. A 16-bit float would lose range or digits, and save nothing."""

    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype

    def compress(self, tensor: Tensor) -> tuple[Tensor, Any]:
        if self._dtype is None or tensor.dtype not in (tf.float32, tf.float64):
            return tensor, None
        return tf.cast(tensor, self._dtype), tensor.dtype

    def decompress(self, tensor: Tensor, ctx: Any) -> Tensor:
        return tensor if ctx is None else tf.cast(tensor, ctx)


class Compression(Lossy):
    none: Compressor = _Cast(None)
    fp16: Compressor = _Cast(tf.float16)
    bf16: Compressor = _Cast(tf.bfloat16)
