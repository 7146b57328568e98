"""The replica check of tapes and optimizers."""

import pytest

import commlib


def stepper(tf, hvd, kind, variables, rate=0.125, local=(), **options):
    """Return a function that takes one step on a loss whose gradients are all 1."""

    def loss():
        return sum(tf.reduce_sum(tf.gather(each, [0, 1])) for each in variables)

    if kind == "v1":
        inner = tf.compat.v1.train.GradientDescentOptimizer(rate)
        optimizer = hvd.DistributedOptimizer(inner, **options)
        for each in local:
            optimizer.register_local_var(each)

        def minimize():
            optimizer.minimize(loss, var_list=variables)

        return minimize

    def step():
        with hvd.DistributedGradientTape(tf.GradientTape(), **options) as tape:
            tape.watch(variables)
            value = loss()
        for each in local:
            tape.register_local_source(each)
        for variable, grad in zip(variables, tape.gradient(value, variables), strict=True):
            variable.assign_sub(rate * tf.convert_to_tensor(grad))

    return step


def repeat(step, times):
    for _ in range(times):
        step()


@pytest.mark.parametrize(
    ("kind", "options", "calls"),
    [
        ("tape", {}, 10),
        ("tape", {"sparse_as_dense": True}, 10),
        ("v1", {}, 10),
        ("v1", {"backward_passes_per_step": 2}, 20),
        ("v1", {"op": 2}, 10),  # Adasum
    ],
)
def test_weights_that_differ_raise_at_the_tenth_step(on_tf, mode, kind, options, calls):
    @on_tf
    def _(tf, hvd, rank):
        variables = [tf.Variable([1.0, 2.0]), tf.Variable([1.0, rank // 2], name="odd")]
        step = mode(tf, stepper(tf, hvd, kind, variables, **options))
        repeat(step, calls - 1)
        with pytest.raises(commlib.DivergenceError, match="differ in 'odd") as caught:
            step()
        assert (caught.value.tensor, caught.value.ranks) == ("odd:0", [2])
        assert hvd.allreduce(1, op=hvd.Sum) == 3


@pytest.mark.parametrize(("kind", "options"), [("tape", {}), ("v1", {"op": 2})])
def test_autograph_has_nothing_to_warn_of(on_tf, kind, options):
    @on_tf
    def _(tf, hvd, rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")  # which raises in place of warning
            tf.function(stepper(tf, hvd, kind, [tf.Variable([1.0, 2.0])], **options))()


def test_a_corrupted_value_is_noticed_within_200_steps(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        weight = tf.Variable([1.0, 2.0])
        step = tf.function(stepper(tf, hvd, "tape", [weight], 2.0**-10), autograph=False)
        repeat(step, 10)
        weight.assign_add([0, rank == 1])
        with pytest.raises(commlib.DivergenceError, match="on rank 1"):
            repeat(step, 200)


def test_a_session_notices_different_learning_rates(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        v1 = tf.compat.v1
        with tf.Graph().as_default(), v1.Session() as session:
            weights = [tf.Variable(1.0, name="odd"), tf.Variable(1.0)]
            steps = [
                hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(rate)).minimize(2 * each)
                for each, rate in zip(weights, [0.5 + (rank == 0), 0.5], strict=True)
            ]
            session.run(v1.global_variables_initializer())
            repeat(lambda: session.run(steps), 9)
            with pytest.raises(commlib.DivergenceError, match="differ in 'odd") as caught:
                session.run(steps)
        assert caught.value.ranks == [0]


@pytest.mark.parametrize("kind", ["tape", "v1"])
def test_what_may_differ_is_not_compared(on_tf, mode, kind):
    @on_tf
    def _(tf, hvd, rank):
        ends = hvd.add_process_set([0, 2])
        shared, own = tf.Variable([rank, 0.0]), tf.Variable([rank, 0.0])
        frozen = [tf.Variable([rank, 0.0], trainable=False)] * (kind == "tape")
        step = stepper(tf, hvd, kind, [shared, own, *frozen], local=[own], process_set=ends)
        step = mode(tf, step)
        step()
        if ends.included():
            hvd.broadcast_variables([shared], 0, process_set=ends)
        repeat(step, 11)
        assert shared.numpy().tolist() == [(rank == 1) - 1.5, -1.5]
        hvd.remove_process_set(ends)


def test_a_first_step_of_many_tapes_may_be_followed_by_the_broadcast(on_tf, mode):
    @on_tf
    def _(tf, hvd, rank):
        weight = tf.Variable([rank, 0.0])
        accumulate, update = (mode(tf, stepper(tf, hvd, "tape", [weight], r)) for r in (0.0, 1.0))
        repeat(accumulate, 11)
        update()
        hvd.broadcast_variables([weight], 0)
        repeat(update, 10)
        assert weight.numpy().tolist() == [-11, -11]


def test_those_tapes_may_share_only_some_variables(on_tf, mode):
    @on_tf
    def _(tf, hvd, rank):
        trunk, *heads = (tf.Variable([rank, number], dtype=tf.float32) for number in range(3))
        tasks = [mode(tf, stepper(tf, hvd, "tape", [trunk, head], 0.0)) for head in heads]
        repeat(lambda: [task() for task in tasks], 6)


@pytest.mark.parametrize("kind", ["tape", "v1"])
def test_the_root_alone_may_make_its_model_anew_and_broadcast_it(on_tf, mode, kind):
    @on_tf
    def _(tf, hvd, rank):
        def new_model():
            weight = tf.Variable([1.0, 2.0])
            return weight, mode(tf, stepper(tf, hvd, kind, [weight], 1.0 + rank))

        weight, step = new_model()
        repeat(step, 3)
        if rank == 0:
            weight, step = new_model()
        hvd.broadcast_variables([weight], 0)
        repeat(step, 9)
        with pytest.raises(commlib.DivergenceError):
            step()


def test_a_graph_compares_the_weights_between_two_updates(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        weight = tf.Variable([1.0, 1.0])

        def late(x, is_late):
            for _ in range(30 * is_late):
                x = tf.math.maximum(x, tf.sin(x) - 99)
            return x

        @tf.function(autograph=False)
        def step(one):
            # Neither update depends on the reduction, nor does that depend on them.
            weight.assign_add(late(one, rank == 0))
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = tf.reduce_sum(weight * late(one, rank == 1))
            grad = tape.gradient(loss, weight)
            weight.assign_add(one)
            return grad

        repeat(lambda: step(tf.ones(2)), 10)
        assert weight.numpy().tolist() == [21, 21]


def test_the_ranks_may_trace_again_at_different_steps(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        @tf.function(autograph=False)
        def step(weight, trace):
            stepper(tf, hvd, "v1", [weight])()

        weight = tf.Variable([1.0, rank // 2, 0, 0, 0])
        for number in range(9):
            step(weight, number > rank)
        with pytest.raises(commlib.DivergenceError, match="on rank 2"):
            step(weight, True)
