import time

import pytest

import commlib


def test_ranks_whose_inputs_are_ready_in_different_orders_do_not_deadlock(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        def late(x, index):
            """Put a different collective behind a long chain of ops on each rank."""
            for _ in range(30 * ((index + rank) % 3)):
                x = tf.math.maximum(x, tf.sin(x) - 99)
            return x

        variables = [tf.Variable(tf.ones(n + 1)) for n in range(6)]

        def reduce(n):
            # A variable takes a call out of the order that tf.function keeps among stateful ops.
            return hvd.allreduce(late(tf.ones(n + 1), n) * variables[n], op=hvd.Sum, name=str(n))

        def in_a_loop(n):
            return tf.while_loop(
                lambda i, _: i < 2, lambda i, _: (i + 1, reduce(n)), (0, tf.ones(n + 1))
            )[1]

        def in_a_branch(n):
            return tf.cond(
                late(tf.constant(1.0), n) > 0, lambda: reduce(n), lambda: tf.zeros(n + 1)
            )

        def nested(n):
            return tf.function(reduce, autograph=False)(n)

        ways = [reduce, nested, in_a_loop, in_a_branch, nested, reduce]
        step = tf.function(lambda: [way(n) for n, way in enumerate(ways)], autograph=False)
        for turn in range(3):
            time.sleep(0.05 * (turn == rank))
            assert [x.numpy().tolist() for x in step()] == [[3] * (n + 1) for n in range(6)]


def late_on(tf, hvd, rank, y):
    """Return `y`. All ranks have one graph, in which this rank takes longer over the gradient."""

    def late(y=y):
        for _ in range(10):
            y = tf.math.maximum(y, tf.sin(y) - 99)
        return y

    return tf.cond(hvd.rank_op() == rank, late, lambda: y)


def test_the_gradient_of_a_function_keeps_its_collectives_in_order(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        @tf.function(autograph=False)
        def forward(xs):
            ys = [hvd.allreduce(x, op=hvd.Sum, name=str(n)) for n, x in enumerate(xs)]
            return [late_on(tf, hvd, n, y) for n, y in enumerate(ys)]

        xs = [tf.ones(n + 1) for n in range(3)]
        with tf.GradientTape() as tape:
            tape.watch(xs)
            ys = forward(xs)
        assert [g.numpy().tolist() for g in tape.gradient(ys, xs)] == [[3], [3, 3], [3, 3, 3]]


def test_a_collective_runs_where_its_result_is_unused(on_tf):
    @on_tf
    def results(tf, hvd, rank):
        @tf.function(autograph=False)
        def step():
            total = hvd.allreduce(1, op=hvd.Sum, name="for rank 0")
            return total if rank == 0 else tf.constant(0)

        return int(step())

    assert results == [3, 0, 0]


def test_shapes_that_are_unknown_while_tracing(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        @tf.function(input_signature=[tf.TensorSpec(None)])
        def step(x):
            for _ in tf.range(2):
                x = hvd.allreduce(x, op=hvd.Sum)
            return hvd.allgather(x)

        assert step(tf.ones([1, 2])).numpy().tolist() == [[9, 9]] * 3
        assert step(tf.ones([1])).numpy().tolist() == [9] * 3


def test_xla_is_refused_with_advice_but_may_compile_the_rest(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        inner = tf.function(lambda x: hvd.allreduce(x), autograph=False)
        assert inner(tf.constant(1.0)) == 1
        for fn in (hvd.allreduce, lambda _: hvd.size_op()):
            with pytest.raises(ValueError, match="pass jit_compile=False"):
                tf.function(fn, jit_compile=True, autograph=False)(tf.constant(1.0))
        with pytest.raises(tf.errors.InvalidArgumentError, match="needs_jit_compile_False"):
            tf.function(inner, jit_compile=True, autograph=False)(tf.constant(1.0))
        double = tf.function(lambda x: 2 * x, jit_compile=True, autograph=False)
        step = tf.function(lambda x: hvd.allreduce(double(x)), autograph=False)
        assert step(tf.constant(float(rank))) == 2


def test_the_gradient_of_nested_functions_keeps_its_collectives_in_order(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        @tf.function(autograph=False)
        def total(x):
            return hvd.allreduce(x, op=hvd.Sum)

        def in_a_branch(x):
            return tf.cond(x > 0, lambda: hvd.allreduce(x, op=hvd.Sum), lambda: x)

        @tf.function(autograph=False)
        def forward(xs):
            # They have one shape and no name, so any two could be added by mistake.
            ys = [way(x) for way, x in zip([total, total, in_a_branch], xs, strict=True)]
            return [late_on(tf, hvd, n, y) * 10.0**n for n, y in enumerate(ys)]

        xs = [tf.constant(1.0) for _ in range(3)]
        with tf.GradientTape() as tape:
            tape.watch(xs)
            ys = forward(xs)
        assert [float(g) for g in tape.gradient(ys, xs)] == [3, 30, 300]


def test_a_function_is_traced_again_if_the_ranks_that_it_read_have_changed(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        inner = tf.function(lambda: hvd.size(), autograph=False)
        assert inner() == 3
        outer = tf.function(lambda: (inner(), hvd.global_process_set.rank()), autograph=False)
        assert [int(n) for n in outer()] == [3, rank]
        hvd.shutdown()
        hvd.init([1, 2] if rank else [0])
        assert [int(n) for n in outer()] == [[1, 0], [2, 0], [2, 1]][rank]
        hvd.shutdown()
        hvd.init()
        assert [int(n) for n in outer()] == [3, rank]


def test_gradients_of_different_variables_are_never_added(on_tf, mode):
    @on_tf
    def _(tf, hvd, rank):
        weights = [tf.Variable([1.0]), tf.Variable([1.0])]

        def step(loss):
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                value = loss()
            return tape.gradient(value, weights)

        for message, loss in [
            ("'gradient 1'", lambda: 3 * weights[rank % 2]),
            ("'gradient 1'", lambda: tf.gather(weights[rank % 2], [0])),
            ("'no gradient'", lambda: tf.ones(1) if rank == 1 else weights[0] * weights[1]),
        ]:
            with pytest.raises(commlib.MismatchError, match=f"rank 1 .*{message}"):
                mode(tf, step)(loss)
        assert mode(tf, step)(lambda: tf.ones(1)) == [None, None]


def test_an_error_of_the_programs_own_op_keeps_its_type_whatever_it_says(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        with pytest.raises(commlib.MismatchError) as ours:
            tf.function(lambda: hvd.allreduce(tf.ones(rank), name="x"), autograph=False)()
        assert ours.value.position == 0

        def fail():
            raise RuntimeError("TensorMismatchError: the ranks disagree on allreduce 'x'")

        with pytest.raises(tf.errors.UnknownError) as theirs:
            tf.function(lambda: tf.numpy_function(fail, [], tf.bool), autograph=False)()
        assert not isinstance(theirs.value, commlib.CommError)
