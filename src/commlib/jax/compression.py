"""`Compression` for JAX's arrays."""

from typing import Any

import jax.numpy as jnp

from commlib.training.casting import FLOAT_BITS, Cast, NoneCompressor
from commlib.training.compression import Lossy


class Narrowing(Cast):
    """A cast to a `dtype` that the user has chosen."""

    def __init__(self, dtype: Any) -> None:
        if self.name_of(dtype) not in FLOAT_BITS:
            raise ValueError(
                f"dtype must be a floating-point type of 16 bits or more, not {dtype!r}"
            )
        super().__init__(dtype)


class Compression(Lossy):
    """The values for a `compression` argument. Its methods make the lossy compressors.

    Attributes:
        none: Sends tensors unchanged.
        fp16: Sends float32 and float64 as float16.
        bf16: Sends float32 and float64 as bfloat16, which has float32's range.
    """

    none = NoneCompressor
    fp16 = Narrowing(jnp.float16)
    bf16 = Narrowing(jnp.bfloat16)
