"""Sums and averages of `IndexedSlices`, which stay sparse."""

from dataclasses import replace

import tensorflow as tf

from commlib.tensorflow import primitives
from commlib.tensorflow.primitives import Call, Tensors
from commlib.tensorflow.queries import size_in
from commlib.training.basics import Average
from commlib.training.device_ops import Tensor


def allreduce(slices: Tensors, call: Call) -> Tensors:
    """Rows with the same index add up, so joining the ranks' rows sums them."""
    if not slices:
        return []
    parts = [x.values for x in slices] + [x.indices for x in slices]
    gathered = primitives.allgather(
        parts, replace(call, labels=[*call.labels] * 2, names=[*call.names] * 2)
    )
    joined = [
        tf.IndexedSlices(values, indices, x.dense_shape)
        for x, values, indices in zip(slices, gathered, gathered[len(slices) :], strict=False)
    ]
    if call.op != Average and call.prescale == call.postscale == 1:
        return joined
    divisor = size_in(call.process_set, tf.int64) if call.op == Average else 1
    return [divided(x, divisor, call.prescale, call.postscale) for x in joined]


def divided(x: Tensor, divisor: Tensor, prescale: float = 1, postscale: float = 1) -> Tensor:
    """Divide a tensor or `IndexedSlices` by an integer, in the same dtype. Integers truncate."""
    is_sparse = isinstance(x, tf.IndexedSlices)
    values, indices, positions = (x.values, x.indices, None) if is_sparse else (x, None, None)
    # Rounding each row by itself would change the sum of the rows that have the same index.
    if is_sparse and (x.dtype.is_integer or x.dtype.size == 2):
        indices, positions = tf.unique(indices)

    def total(rows: Tensor) -> Tensor:
        if positions is None:
            return rows
        return tf.math.unsorted_segment_sum(rows, positions, tf.size(indices))

    if x.dtype.is_integer and postscale != 1:
        sums = total(tf.cast(_scaled(values, prescale), tf.float64))
        values = sums * postscale / tf.cast(divisor, tf.float64)
    elif x.dtype.is_integer:
        wide = tf.uint64 if x.dtype.is_unsigned else tf.int64
        values, divisor = _scaled(tf.cast(values, wide), prescale), tf.cast(divisor, wide)
        # Quotients and remainders are added separately, since the sum may not fit in 64 bits.
        remainder = total(values % divisor)
        floor = total(values // divisor) + remainder // divisor
        is_too_low = (tf.cast(floor, tf.float32) < 0) & tf.cast(remainder % divisor, tf.bool)
        values = floor + tf.cast(is_too_low, wide)
    else:
        wide = tf.float32 if x.dtype.size == 2 else x.dtype
        factor = prescale * postscale / tf.cast(divisor, tf.float64)
        values = total(tf.cast(values, wide) * tf.cast(factor, wide))
    values = tf.cast(values, x.dtype)
    return tf.IndexedSlices(values, indices, x.dense_shape) if is_sparse else values


def _scaled(integers: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return integers
    return tf.cast(tf.cast(integers, tf.float64) * factor, integers.dtype)
