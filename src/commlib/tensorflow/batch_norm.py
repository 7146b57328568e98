"""Batch normalization over the batches of all ranks."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import keras
import tensorflow as tf

from commlib.tensorflow import _compat
from commlib.tensorflow.collectives import allreduce, grouped_allreduce
from commlib.training import basics
from commlib.training.basics import Sum
from commlib.training.device_ops import Tensor

_Layer = keras.layers.BatchNormalization


def SyncBatchNormalization(fused: bool = False, **kwargs: Any) -> Any:
    """Return a `keras.layers.BatchNormalization` whose statistics span the ranks.

    It is Keras's own class, so that a saved model loads where there is no commlib.

    Args:
        fused: Must be False.
        **kwargs: Go to Keras's layer.

    Raises:
        ValueError: `fused` is true.
    """
    if fused:
        raise ValueError("SyncBatchNormalization cannot be fused")
    return synchronize(_Layer(**kwargs | {"synchronized": True}))


def synchronize(layer: Any) -> Any:
    """Have a layer always reduce its statistics, and keep XLA from compiling its model."""
    _compat.set_moments(layer, functools.partial(_moments, layer.axis))
    layer.supports_jit = False
    return layer


def _moments_of_any_layer(
    keras_moments: Callable[..., Any], layer: Any, inputs: Tensor, mask: Tensor | None
) -> Any:
    """A clone or a loaded copy is made from the configuration, which says only `synchronized`."""
    # Under a strategy the flag is about its replicas.
    if layer.synchronized and basics.is_initialized() and not tf.distribute.has_strategy():
        return _moments(layer.axis, inputs, mask)
    return keras_moments(layer, inputs, mask)


def _moments(axis: int, inputs: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    axes = [each for each in range(inputs.shape.rank) if each != axis % inputs.shape.rank]
    if mask is None:
        count = tf.cast(tf.reduce_prod(tf.gather(tf.shape(inputs, tf.int64), axes)), inputs.dtype)
    else:
        mask = tf.broadcast_to(tf.cast(mask, tf.bool)[..., tf.newaxis], tf.shape(inputs))
        count = tf.reduce_sum(tf.cast(mask, inputs.dtype), axes, keepdims=True)

    def total(x: Tensor) -> Tensor:
        return tf.reduce_sum(x if mask is None else tf.where(mask, x, 0), axes, keepdims=True)

    # With no name, since all layers would share it, and their gradients could be confused.
    sums, count = grouped_allreduce([total(inputs), count], op=Sum)
    mean = tf.math.divide_no_nan(sums, count)
    # A second pass, because the mean of squares loses the variance when the mean is large.
    squares = allreduce(total(tf.square(inputs - mean)), op=Sum)
    return tf.reshape(mean, [-1]), tf.reshape(tf.math.divide_no_nan(squares, count), [-1])


if keras.backend.backend() == "tensorflow":
    with suppress(ImportError):  # `synchronize` raises it, for the programs that need the name
        _compat.wrap_moments(_moments_of_any_layer)
