"""The gradients of collectives. Rank r weighs its result by r + 1, which is 2 on average."""

import dataclasses

import numpy as np
import pytest
from harness import SHORT_TIMEOUT

import commlib


@pytest.fixture(params=["eager", "tape in a graph", "graph on a tape"])
def gradient(request):
    where = request.param

    def gradient(tf, rank, collective, x):
        def loss(x):
            return tf.reduce_sum(collective(x)) * (rank + 1)

        def differentiate(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = tf.function(loss, autograph=False)(x) if where == "graph on a tape" else loss(x)
            return tape.gradient(y, x)

        if where == "tape in a graph":
            differentiate = tf.function(differentiate, autograph=False)
        return differentiate(tf.constant(x, tf.float32)).numpy().tolist()

    return gradient


def test_reductions(on_tf, gradient):
    @on_tf
    def _(tf, hvd, rank):
        def of(collective, x, **arguments):
            return gradient(tf, rank, lambda x: collective(x, **arguments), x)

        assert of(hvd.allreduce, [1]) == [2]
        assert of(hvd.allreduce, [1], op=hvd.Sum, prescale_factor=0.5, name="x") == [3]
        assert of(hvd.allreduce, [rank], op=hvd.Max) == [6 * (rank == 2)]
        assert of(hvd.allreduce, [rank + 2], op=hvd.Product) == [6 * 24 / (rank + 2)]
        assert of(hvd.reducescatter, [1] * 4) == [1, 1, 2, 3]
        assert of(hvd.reducescatter, [1] * 4, op=hvd.Sum) == [3, 3, 6, 9]
        assert of(hvd.reducescatter, [rank] * 3, op=hvd.Min) == [(rank == 0) * n for n in (1, 2, 3)]


def test_collectives_that_move_rows(on_tf, gradient):
    @on_tf
    def _(tf, hvd, rank):
        places = np.arange(6, dtype=np.float32)
        own = [[0], [1, 2], [3, 4, 5]][rank]
        assert gradient(tf, rank, lambda x: hvd.allgather(x) * places, own) == [2 * n for n in own]
        assert gradient(tf, rank, lambda x: hvd.allgather(x) * places[:3], 1) == 2 * rank
        assert gradient(tf, rank, lambda x: hvd.broadcast(x, 1), [1]) == [2 * (rank == 1)]
        assert gradient(tf, rank, hvd.alltoall, [1] * 3) == [1, 2, 3]
        assert gradient(tf, rank, lambda x: hvd.alltoall(x, [2, 0, 1])[0], [1] * 3) == [1, 1, 3]


def test_a_group_with_integers_and_results_that_some_ranks_leave_unused(on_tf, gradient):
    @on_tf
    def _(tf, hvd, rank):
        def group(x):
            first, _, second = hvd.grouped_allreduce([x[0], tf.constant(1), x[1]], op=hvd.Sum)
            return first if rank else second

        assert gradient(tf, rank, group, [1, 1]) == [5, 1]


@pytest.mark.thorough
def test_backward_passes_in_different_orders_never_add_different_gradients(on_tf, mode):
    @on_tf
    def _(tf, hvd, rank):
        def differentiate(xs):
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(xs)
                ys = [hvd.allreduce(x) for x in xs]
            return [tape.gradient(ys[n], xs[n]) for n in ([1, 0] if rank else [0, 1])]

        step, xs = mode(tf, differentiate), [tf.ones(1), tf.ones(1)]
        if step is not differentiate:
            step.get_concrete_function(xs)  # so that the timeout need not cover the tracing
        hvd.barrier()
        negotiator = hvd.global_process_set.negotiator()
        negotiator.options = dataclasses.replace(negotiator.options, timeout=SHORT_TIMEOUT)
        with pytest.raises(commlib.CommTimeoutError, match="gradient of unnamed operation"):
            step(xs)
        hvd.shutdown()
        hvd.init()
