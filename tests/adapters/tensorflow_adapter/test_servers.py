"""BytePS's API, with parameter servers."""

import numpy as np
from serving import in_rank_order, servers


def test_push_pull(on_tf, mode):
    @on_tf
    def _(tf, bps, rank):
        x = tf.fill([300, 100], rank + 1.0)
        assert np.all(bps.push_pull(x, "scope") == 2)
        with servers():
            onebit = bps.Compression.onebit()

            def forms(x):
                with tf.GradientTape() as tape:
                    tape.watch(x)
                    mean = bps.push_pull(x, name="x", priority=3)
                    loss = tf.reduce_sum(mean) * rank
                return [
                    mean,
                    tape.gradient(loss, x),
                    bps.push_pull(x, average=False, compression=bps.Compression.fp16),
                    bps.push_pull(x, op=bps.Sum, compression=onebit, name="signs"),
                ]

            assert [np.unique(y).item() for y in mode(tf, forms)(x)] == [2, 1, 6, 6]


def test_enable_async_returns_the_running_total(on_tf, mode):
    @on_tf
    def _(tf, bps, rank):
        with servers(asynchronous=True):
            add = mode(tf, lambda x: bps.push_pull(x, "total", enable_async=True))
            add(tf.zeros(3))
            bps.barrier()
            assert np.all(in_rank_order(rank, 3, lambda: add(tf.ones(3))) == rank + 1)


def test_the_asynchronous_mode_in_a_session(on_tf):
    @on_tf
    def _(tf, bps, rank):
        v1 = tf.compat.v1
        with servers(asynchronous=True), tf.Graph().as_default(), v1.Session() as session:
            weight, share = tf.Variable([64.0]), v1.placeholder(tf.float32, [])
            optimizer = bps.DistributedOptimizer(v1.train.GradientDescentOptimizer(1 / 8))
            train = optimizer.minimize(share * weight**2 / 2)
            session.run(v1.global_variables_initializer())
            session.run(train, {share: 0})
            bps.barrier()
            in_rank_order(rank, 3, lambda: session.run(train, {share: 1}))
            assert session.run(weight) == [56, 48, 40][rank]


def test_the_asynchronous_mode_with_an_optimizer_of_keras(on_tf):
    @on_tf
    def _(tf, bps, rank):
        import keras

        with servers(asynchronous=True):
            weight = keras.Variable([64.0])
            optimizer = bps.DistributedOptimizer(keras.optimizers.SGD(1.0))
            optimizer.apply([tf.zeros(1)], [weight])
            bps.barrier()
            in_rank_order(rank, 3, lambda: optimizer.apply([tf.constant([8.0])], [weight]))
            assert weight.numpy() == [56, 48, 40][rank]
