import runpy
import zipfile
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "tensorflow_digits.py"
STEPS, ROWS = 4, 12


def problem(tf, seed):
    """Return a small model's variables and loss, and batches. The table has sparse gradients."""
    rng = np.random.default_rng(seed)
    variables = [tf.Variable(rng.normal(size=shape)) for shape in [(5, 3), (3, 2), (2,)]]
    table, kernel, bias = variables

    def loss(ids, wanted):
        return tf.reduce_mean((tf.tanh(tf.gather(table, ids)) @ kernel + bias - wanted) ** 2)

    rng = np.random.default_rng(9)
    batches = [(rng.integers(5, size=ROWS), rng.normal(size=(ROWS, 2))) for _ in range(STEPS)]
    return variables, loss, batches


def descend_alone(tf, rate=0.1, passes=1):
    variables, loss, batches = problem(tf, 0)
    for start in range(0, STEPS, passes):
        with tf.GradientTape() as tape:
            total = sum(loss(*batch) for batch in batches[start : start + passes])
        for variable, grad in zip(variables, tape.gradient(total, variables), strict=True):
            variable.assign_sub(rate * tf.convert_to_tensor(grad))
    return variables


def descend(tf, hvd, mode, step):
    variables, loss, batches = problem(tf, hvd.rank())
    hvd.broadcast_variables(variables, root_rank=0)
    run = mode(tf, lambda *batch: step(variables, lambda: loss(*batch)))
    for batch in batches:
        run(*(tf.constant(part[hvd.rank() :: hvd.size()]) for part in batch))
    return variables


def assert_close(variables, expected, tolerance=1e-7):
    for variable, wanted in zip(variables, expected, strict=True):
        np.testing.assert_allclose(variable.numpy(), wanted.numpy(), atol=tolerance)


@pytest.mark.parametrize("options", [{}, {"sparse_as_dense": True, "gradient_predivide_factor": 4}])
def test_a_tape_reaches_the_weights_of_one_process_on_the_whole_batch(on_tf, mode, options):
    @on_tf
    def _(tf, hvd, rank):
        def step(variables, loss):
            with tf.GradientTape() as tape:
                value = loss()
            grads = hvd.DistributedGradientTape(tape, **options).gradient(value, variables)
            assert isinstance(grads[0], tf.IndexedSlices) == (not options)
            for variable, grad in zip(variables, grads, strict=True):
                variable.assign_sub(0.1 * tf.convert_to_tensor(grad))

        assert_close(descend(tf, hvd, mode, step), descend_alone(tf))


@pytest.mark.parametrize(("passes", "is_averaged"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("kind", ["keras", "v1"])
def test_an_optimizer_reaches_the_weights_of_one_process(on_tf, mode, kind, passes, is_averaged):
    @on_tf
    def _(tf, hvd, rank):
        make = (
            tf.keras.optimizers.SGD
            if kind == "keras"
            else tf.compat.v1.train.GradientDescentOptimizer
        )
        optimizer = hvd.DistributedOptimizer(
            make(0.1), backward_passes_per_step=passes, average_aggregated_gradients=is_averaged
        )

        def step(variables, loss):
            if kind == "v1":
                optimizer.minimize(loss, var_list=variables)
                return
            with tf.GradientTape() as tape:
                value = loss()
            optimizer.apply_gradients(zip(tape.gradient(value, variables), variables, strict=True))

        expected = descend_alone(tf, 0.1 / passes if is_averaged else 0.1, passes)
        assert_close(descend(tf, hvd, mode, step), expected)


@pytest.mark.parametrize("kind", ["keras", "v1"])
def test_a_broadcast_after_the_first_pass_leaves_the_accumulated_gradients(on_tf, mode, kind):
    @on_tf
    def _(tf, hvd, rank):
        weight = tf.Variable(tf.zeros(3))
        v1 = tf.compat.v1.train
        inner = tf.keras.optimizers.SGD(1.0) if kind == "keras" else v1.GradientDescentOptimizer(1)
        optimizer = hvd.DistributedOptimizer(inner, backward_passes_per_step=2)
        made = []
        with tf.variable_creator_scope(lambda make, **how: made.append(make(**how)) or made[-1]):
            optimizer.apply_gradients([(-3 * tf.one_hot(rank, 3), weight)])
        state = optimizer.variables if kind == "keras" else made
        assert len(state) >= 2
        mode(tf, lambda: hvd.broadcast_variables([weight, *state], 0))()
        optimizer.apply_gradients([(-3 * tf.one_hot(rank, 3), weight)])
        assert weight.numpy().tolist() == [2, 2, 2]


def test_a_float16_mean_of_passes_does_not_overflow(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        weight = tf.Variable(0, dtype=tf.float16)
        optimizer = hvd.DistributedOptimizer(
            tf.compat.v1.train.GradientDescentOptimizer(1.0),
            backward_passes_per_step=2,
            average_aggregated_gradients=True,
        )
        for _ in range(2):
            optimizer.apply_gradients([(tf.constant(40000, tf.float16), weight)])
        assert weight.numpy() == -40000


def test_a_local_gradient_keeps_its_dtype(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        counts = tf.Variable([0, 0])
        inner = tf.compat.v1.train.GradientDescentOptimizer(1)
        rows = tf.IndexedSlices(tf.constant([-4, -4]), tf.constant([1, 1]), tf.constant([2]))
        inner.compute_gradients = lambda: [(rows, counts)]
        optimizer = hvd.DistributedOptimizer(inner)
        optimizer.register_local_var(counts)
        ((grad, _),) = optimizer.compute_gradients()
        assert (grad.dtype, tf.convert_to_tensor(grad).numpy().tolist()) == (tf.int32, [0, -2])


def test_adasum_combines_the_steps_of_a_v1_optimizer(on_tf, mode):
    @on_tf
    def _(tf, hvd, rank):
        # Orthogonal steps add, and equal ones do not.
        apart, alike = tf.Variable(tf.zeros(3)), tf.Variable(0.0)
        inner = tf.compat.v1.train.GradientDescentOptimizer(1.0)
        optimizer = hvd.DistributedOptimizer(inner, op=hvd.Adasum, backward_passes_per_step=2)

        def minimize():
            optimizer.minimize(lambda: -apart[rank] - alike, var_list=[apart, alike])

        step = mode(tf, minimize)
        step()
        assert apart.numpy().tolist() == np.eye(3)[rank].tolist()
        step()
        assert (apart.numpy().tolist(), alike.numpy()) == ([2, 2, 2], 2)


def test_a_tape_keeps_structure_none_and_local_sources(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        layer = tf.keras.layers.Dense(1, use_bias=False)
        layer.build((1, 1))
        sources = {"shared": tf.Variable(1.0), "unused": tf.Variable(1.0), "own": layer.kernel}
        tape = hvd.PartialDistributedGradientTape(
            tf.GradientTape(persistent=True), local_layers=layer
        )
        with tape:
            loss = (sources["shared"] + layer(tf.ones((1, 1)))) * 3 * rank
        grads = tape.gradient(loss, sources)
        assert (grads["shared"], grads["unused"], grads["own"]) == (3, None, rank)
        local, shared = tape.get_local_and_global_gradients(
            loss, [sources["shared"], layer.kernel.value]
        )
        assert (local[0][1], shared[0][1]) == (rank, 3)


@pytest.mark.parametrize("is_masked", [False, True])
def test_batch_norm_matches_one_process_on_the_whole_batch(on_tf, mode, is_masked):
    @on_tf
    def _(tf, hvd, rank):
        x, weights = np.random.default_rng(0).normal(50, 1, size=(2, 6, 4, 3)).astype("float32")
        mask = weights[..., 0] > 49.5

        def run(layer, rows):
            inputs = tf.constant(x[rows])
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                y = layer(
                    inputs, training=True, mask=tf.constant(mask[rows]) if is_masked else None
                )
                loss = tf.reduce_sum(y * (weights[rows] - 50))
            return y, tape.gradient(loss, inputs)

        own = [slice(0, 1), slice(1, 3), slice(3, 6)][rank]
        ours, plain = (
            hvd.SyncBatchNormalization(momentum=0.5),
            tf.keras.layers.BatchNormalization(momentum=0.5),
        )
        ours.build(x.shape)
        expected = [whole[own] for whole in run(plain, slice(None))]
        assert_close(mode(tf, lambda: run(ours, own))(), expected, 1e-3)
        assert_close(ours.weights, plain.weights, 1e-3)


def test_batch_norm_is_saved_as_keras_own_and_synchronized_again_when_loaded(on_tf, tmp_path):
    @on_tf
    def _(tf, hvd, rank):
        import commlib.tensorflow.keras as hvd_keras

        path = tmp_path / f"{rank}.keras"
        tf.keras.Sequential([tf.keras.Input([1]), hvd.SyncBatchNormalization(epsilon=0)]).save(path)
        x = tf.constant([[rank - 1.0], [rank + 1.0]])
        assert b"commlib" not in zipfile.ZipFile(path).read("config.json")
        loaded = tf.keras.models.load_model(path)
        for model in (loaded, tf.keras.models.clone_model(loaded), hvd_keras.load_model(path)):
            np.testing.assert_allclose(model(x, training=True), (x - 1) / (5 / 3) ** 0.5, atol=1e-5)
        hvd.shutdown()
        np.testing.assert_allclose(loaded(x, training=True), [[-1], [1]], atol=1e-5)
        hvd.init()


def test_a_monitored_session_starts_from_the_roots_variables(on_tf):
    @on_tf
    def values(tf, hvd, rank):
        with tf.Graph().as_default():
            variable = tf.compat.v1.get_variable("v", initializer=float(rank))
            hooks = [hvd.BroadcastGlobalVariablesHook(2)]
            with tf.compat.v1.train.MonitoredTrainingSession(hooks=hooks) as session:
                return float(session.run(variable))

    assert values == [2, 2, 2]


def test_the_example_learns(on_tf):
    pytest.importorskip("sklearn", reason="the example's data comes with scikit-learn")

    @on_tf
    def accuracies(tf, hvd, rank):
        return runpy.run_path(str(EXAMPLE))["main"]()

    assert len(set(accuracies)) == 1
    assert accuracies[0] > 0.93
