"""The graph of a `tf.compat.v1.Session`."""

import contextlib
import os
import time

import numpy as np
import pytest

import commlib


@contextlib.contextmanager
def new_session(tf, threads=1, control_flow=2):
    v1 = tf.compat.v1
    config = v1.ConfigProto(inter_op_parallelism_threads=threads, use_per_session_threads=True)
    if control_flow == 1:
        v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session(config=config) as session:
            yield session
    finally:
        v1.enable_control_flow_v2()


def delayed(tf, x, seconds):
    def sleep(x, seconds):
        time.sleep(float(seconds))
        return x

    return tf.reshape(tf.numpy_function(sleep, [x, seconds], x.dtype), x.shape)


def test_a_session_runs_only_what_it_is_asked_for(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        v1 = tf.compat.v1
        with new_session(tf) as session:
            weight = tf.Variable(float(rank))
            start = hvd.broadcast_global_variables(1)
            optimizer = hvd.DistributedOptimizer(
                v1.train.GradientDescentOptimizer(1.0), backward_passes_per_step=2
            )
            step = optimizer.minimize(weight * rank)
            session.run(v1.global_variables_initializer())
            session.run(start)
            seen = []
            for _ in range(4):
                session.run(step)
                seen.append(session.run(weight))
        assert seen == [1, -1, -1, -3]


def test_collectives_may_become_ready_in_any_order(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        with new_session(tf) as session:
            inputs = [tf.constant(float(n)) for n in range(6)]
            # Each rank reaches them one by one, in an order of its own.
            before = []
            for n in np.random.default_rng(rank).permutation(6):
                with tf.control_dependencies(before):
                    inputs[n] = delayed(tf, inputs[n], 0.002)
                before = [inputs[n]]
            totals = [hvd.allreduce(x, op=hvd.Sum) for x in inputs[:5]]
            weight = tf.Variable(1.0)
            optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(1.0))
            ((mean, _),) = optimizer.compute_gradients(weight * inputs[5], [weight])
            session.run(weight.initializer)
            for _ in range(3):
                assert session.run([*totals, mean]) == [0, 3, 6, 9, 12, 5]
            assert session.run(totals[2]) == 6


def test_the_calls_of_one_function_are_told_apart(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        inner = tf.function(lambda x: hvd.allreduce(x, op=hvd.Sum), autograph=False)
        outer = tf.function(lambda x: inner(x), autograph=False)
        with new_session(tf, threads=3) as session:
            xs = [delayed(tf, tf.constant(10.0**n), 0.1 * (n == rank)) for n in range(3)]
            totals = [inner(xs[0]), outer(xs[1]), outer(xs[2])]
            assert session.run([totals, tf.gradients(totals, xs, xs)]) == [[3, 30, 300]] * 2


def test_the_ranks_may_differentiate_in_different_orders(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        with new_session(tf) as session:
            xs = [tf.constant(10.0**n) for n in range(2)]
            totals = [hvd.allreduce(x, op=hvd.Sum) for x in xs]
            order = [1, 0] if rank else [0, 1]
            grads = {n: tf.gradients(totals[n], xs[n], xs[n])[0] for n in order}
            assert session.run(grads) == {0: 3, 1: 30}


@pytest.mark.parametrize("version", [1, 2])
def test_the_iterations_of_a_loop_are_told_apart(on_tf, version):
    @on_tf
    def _(tf, hvd, rank):
        @tf.autograph.experimental.do_not_convert
        def total(x):
            seconds = 0.1 * tf.cast(tf.equal(x, rank), tf.float64)
            return hvd.allreduce(delayed(tf, x, seconds), op=hvd.Sum)

        with new_session(tf, threads=3, control_flow=version) as session:
            assert session.run(tf.map_fn(total, tf.range(3))).tolist() == [0, 3, 6]


def test_a_rank_may_leave_out_the_ops_of_a_set_that_it_is_not_in(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        ends = hvd.add_process_set([0, 2])
        with new_session(tf) as session:
            if ends.included():
                assert session.run(hvd.allreduce(1, op=hvd.Sum, process_set=ends)) == 2
            assert session.run(hvd.allreduce(1, op=hvd.Sum)) == 3
        hvd.remove_process_set(ends)


def test_each_result_of_an_in_place_broadcast_overwrites_all_the_variables(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        v1 = tf.compat.v1
        with new_session(tf) as session:
            variables = [v1.Variable(rank, use_resource=each) for each in (True, False)]
            variables.append(tf.keras.Variable(rank, dtype="int32"))
            results = hvd.broadcast_(variables, 2)
            for fetch, expected in [(results, [2] * 3), (results[0], 2), (tf.group(results), None)]:
                session.run(v1.global_variables_initializer())
                assert session.run(fetch) == expected
                assert session.run([tf.convert_to_tensor(each) for each in variables]) == [2] * 3


def test_errors_have_horovods_types_and_the_session_goes_on(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        with new_session(tf) as session:
            with pytest.raises(tf.errors.FailedPreconditionError, match="disagree") as caught:
                session.run(hvd.allreduce(tf.ones(1 + rank)))
            assert isinstance(caught.value, commlib.MismatchError)
            with pytest.raises(tf.errors.InvalidArgumentError, match="root_rank must be"):
                session.run(hvd.broadcast(1, 3))
            with pytest.raises(ValueError if rank == 1 else commlib.MismatchError, match="99"):
                session.run(hvd.allreduce(1, op=99 if rank == 1 else hvd.Sum))
            assert session.run(hvd.allreduce(1, op=hvd.Sum)) == 3


def test_the_end_of_the_data_leaves_the_collectives_working(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        with new_session(tf, threads=2) as session:
            iterator = tf.compat.v1.data.make_initializable_iterator(tf.data.Dataset.range(2))
            # Rank 0 reaches the end while it waits for the others.
            with tf.control_dependencies([delayed(tf, tf.constant(0), 0.02)]):
                inputs = [iterator.get_next()]
            inputs.append(delayed(tf, tf.constant(1), 0.03 * rank))
            fetches = [hvd.allreduce(x, op=hvd.Sum) for x in inputs]
            for _ in range(3):
                session.run(iterator.initializer)
                assert [session.run(fetches) for _ in range(2)] == [[0, 3], [3, 3]]
                with pytest.raises(tf.errors.OutOfRangeError):
                    session.run(fetches)


def test_after_an_error_all_ranks_have_made_the_same_collectives(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        with new_session(tf, threads=2) as session:
            rows, step = (tf.compat.v1.placeholder(tf.int32, shape) for shape in ([None], []))
            fetches = [hvd.allreduce(rows), step]
            for late in range(3):
                fetches[1] = hvd.allreduce(delayed(tf, fetches[1], 0.01 * (rank == late)))
            for number in range(3):
                with pytest.raises(commlib.MismatchError):
                    session.run(fetches, {rows: [0] * (1 + rank), step: -1})
                assert session.run(fetches, {rows: [0], step: number})[1] == number


def test_a_loop_may_reduce_gradients(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        @tf.autograph.experimental.do_not_convert
        def mean(x):
            x = delayed(tf, x, 0.05 * tf.cast(tf.equal(x, rank), tf.float64))
            return optimizer.compute_gradients(weight * x, [weight])[0][0]

        with new_session(tf, threads=3) as session:
            weight = tf.Variable(1.0)
            optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(1.0))
            means = tf.map_fn(mean, tf.range(3.0))
            session.run(weight.initializer)
            assert session.run(means).tolist() == [0, 1, 2]


def test_collectives_share_their_threads(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        with new_session(tf) as session:
            before = len(os.listdir("/proc/self/task"))
            assert session.run([hvd.allreduce(n) for n in range(20)]) == list(range(20))
            assert len(os.listdir("/proc/self/task")) < before + 10


@pytest.mark.parametrize("version", [1, 2])
def test_adasum_combines_the_steps(on_tf, version):
    @on_tf
    def _(tf, hvd, rank):
        v1 = tf.compat.v1
        with new_session(tf, control_flow=version) as session:
            weight = v1.Variable(tf.zeros(3), use_resource=version == 2)
            inner = v1.train.GradientDescentOptimizer(1.0)
            step = hvd.DistributedOptimizer(inner, op=hvd.Adasum).minimize(-tf.gather(weight, rank))
            session.run(v1.global_variables_initializer())
            for _ in range(2):
                session.run(step)
            assert session.run(weight).tolist() == [2, 2, 2]  # orthogonal steps add
