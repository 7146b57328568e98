"""TensorFlow's tensors on a GPU, for the engine."""

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from commlib.training import basics
from commlib.training.device_ops import DeviceOps, Shape, Tensor


class GpuOps(DeviceOps):
    """For real floats only. TensorFlow hides its stream, so each call waits for the GPU."""

    device = "cuda"
    is_mutable = False

    def __init__(self, name: str) -> None:
        self._name = name

    def describe(self, x: Tensor) -> tuple[str, Shape]:
        return x.dtype.name, tuple(x.shape.as_list())

    def copy(self, x: Tensor) -> Tensor:
        return x

    def to_host(self, x: Tensor) -> NDArray[Any]:
        return super().to_host(x.numpy())

    def from_host(self, array: NDArray[Any], out: Tensor | None = None) -> Tensor:
        return tf.identity(array)

    def scaled(self, x: Tensor, factor: float, out: Tensor = None) -> Tensor:
        if factor == 1:
            return x
        # In its own type, a 16-bit float would round the factor first.
        wide = tf.float32 if x.dtype.size == 2 else x.dtype
        return tf.cast(tf.cast(x, wide) * factor, x.dtype)

    def pack(self, parts: Sequence[Tensor], factor: float) -> Tensor:
        return self.scaled(tf.concat([tf.reshape(part, [-1]) for part in parts], 0), factor)

    def unpack(
        self, flat: Tensor, shapes: Sequence[Shape], factor: float, outs: Sequence[Tensor | None]
    ) -> list[Tensor]:
        parts = tf.split(self.scaled(flat, factor), [math.prod(shape) for shape in shapes])
        return [tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]

    def side_stream(
        self, event: object, tensors: Sequence[Tensor]
    ) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = tf.device(self._name)
        return scope


@functools.cache
def own_gpu_ops() -> GpuOps | None:
    """Return the operations of this rank's GPU, or None if tensors must go through the host."""
    # With several in view, each rank would take the first.
    if len(tf.config.list_logical_devices("GPU")) == 1 and basics.cuda_built():
        return GpuOps("GPU:0")
    return None


def gpu_ops_for(tensors: Sequence[Tensor], device: str) -> GpuOps | None:
    """Return None to use the host. It decides by dtype: a traced tensor has no device yet."""
    # TensorFlow keeps some other types in the host's memory, whatever their device.
    if "cpu" in device.lower() or not all(x.dtype.is_floating for x in tensors):
        return None
    return own_gpu_ops()
