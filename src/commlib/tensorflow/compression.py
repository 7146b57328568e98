"""`Compression` for TensorFlow's tensors."""

from typing import Any

import tensorflow as tf

from commlib.training.casting import Cast, NoneCompressor
from commlib.training.casting import Compressor as Compressor
from commlib.training.compression import Lossy
from commlib.training.device_ops import Tensor


class _Cast(Cast):
    def convert(self, tensor: Tensor, dtype: Any) -> Tensor:
        return tf.cast(tensor, dtype)


class Compression(Lossy):
    """The values for a `compression` argument. Its methods make the lossy compressors.

    Attributes:
        none: Sends tensors unchanged.
        fp16: Sends float32 and float64 as float16.
        bf16: Sends float32 and float64 as bfloat16, which has float32's range.
    """

    none = NoneCompressor
    fp16 = _Cast(tf.float16)
    bf16 = _Cast(tf.bfloat16)
