"""Lossy compression of a tape's gradients."""

import numpy as np
import pytest
from harness import assert_same

from commlib import MismatchError
from commlib.training.compression import Lossy


def test_residuals_outlive_the_tape(on_tf, mode):
    @on_tf
    def _(tf, hvd, rank):
        compression = hvd.Compression.topk(0.01)
        slopes = np.random.default_rng(rank).standard_normal((2, 20_000), np.float32)
        # Variables of one name, each with a tape of its own, as in a GAN.
        weights, table = [tf.Variable(slope) for slope in slopes], tf.Variable(tf.ones((3, 2)))

        def step():
            results = []
            for weight, slope in zip(weights, slopes, strict=True):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum(weight * slope) + tf.reduce_sum(tf.gather(table, [rank]))
                tape = hvd.DistributedGradientTape(tape, compression=compression)
                results.append(tape.gradient(loss, [table, weight]))
            return results

        step, reference = mode(tf, step), Lossy.topk(0.01)
        comm = hvd.global_process_set.negotiator().comm
        for _ in range(3):
            for i, (sparse, dense) in enumerate(step()):
                expected = reference.allreduce(comm, slopes[i], name=str(i))
                np.testing.assert_array_equal(dense, expected)
                np.testing.assert_allclose(tf.convert_to_tensor(sparse), np.full((3, 2), 1 / 3))


def test_bf16_and_bad_uses(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        def gradient(compression):
            with tf.GradientTape() as tape:
                loss = weight * 2.0
            return hvd.DistributedGradientTape(tape, compression=compression).gradient(loss, weight)

        weight = tf.Variable(1.0)
        x = tf.constant([2.0**100, 1 + 2.0**-10])
        result = hvd.allreduce(x, compression=hvd.Compression.bf16)
        assert result.numpy().tolist() == [2.0**100, 1]
        with pytest.raises(MismatchError, match=r"(?s)levels=1,.*levels=3,"):
            gradient(hvd.Compression.dithering(1 + rank))
        with pytest.warns(UserWarning, match="gets a new compressor in every step"):
            assert [gradient(hvd.Compression.onebit()) for _ in range(5)] == [2] * 5


def test_16_bit_floats_keep_their_range_and_their_digits(on_tf, mode):
    @on_tf
    def _(tf, hvd, rank):
        for compression, x in [
            (hvd.Compression.fp16, tf.constant([2.0**100, 2.0**-100], tf.bfloat16)),
            (hvd.Compression.bf16, tf.constant([1 + 2.0**-10], tf.float16)),
        ]:
            mean = mode(tf, hvd.allreduce)(x, compression=compression)
            assert_same(mean.numpy(), x.numpy())
