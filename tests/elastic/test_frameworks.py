"""Each framework's training, through a rank failure and the arrival of a new rank.

Three ranks take two steps. Rank 0 dies in the fourth, before any commit of the third. Two ranks
take two steps, and then wait for a third to take the last two.
"""

import importlib.util
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from commlib.rendezvous.elastic import connection

SIZES = [3, 3, 2, 2, 3, 3]
RATE, MOMENTUM = 0.1, 0.5


def needs(*packages):
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def target(step, rank):
    return np.arange(4, dtype=np.float32) * (1 + rank) + step


def simulated(rates=(RATE,) * 6, summed=False):
    """SGD with momentum from zeros, on half the squared distance to each rank's target."""
    weights, velocity = np.zeros(4), np.zeros(4)
    for step, (size, rate) in enumerate(zip(SIZES, rates, strict=True)):
        gradient = sum(weights - target(step, rank) for rank in range(size))
        velocity = MOMENTUM * velocity + gradient / (1 if summed else size)
        weights = weights - rate * velocity
    return weights


def await_newcomer(hvd, state):
    Path(os.environ["GATE"]).touch()
    while hvd.size() == 2:
        state.check_host_updates()
        time.sleep(0.05)


def run_scenario(hvd, state, take_step, die_if):
    is_victim = hvd.rank() == 0

    @hvd.elastic.run
    def train(state):
        while state.step < len(SIZES):
            die_if(is_victim and state.step == 3)
            if state.step == 4:
                await_newcomer(hvd, state)
            take_step(target(state.step, hvd.rank()))
            state.step += 1
            if state.step % 2 == 0:
                state.commit()

    train(state)


@pytest.fixture
def launch_scenario(launch, tmp_path):
    def run(body, **env):
        def in_time():
            # A newcomer must not come before step 4, however slow the machine.
            gate = Path(os.environ["GATE"])
            while connection().worker >= 3 and not gate.exists():
                time.sleep(0.05)
            return body()

        env |= {"OMP_NUM_THREADS": "1", "GATE": str(tmp_path / "gate")}
        return launch(in_time, 3, min_np=2, env=env)

    return run


@needs("torch")
def test_pytorch(launch_scenario, die_if):
    def body():
        import torch

        import commlib.torch as hvd

        hvd.init()
        ways = {
            "plain": {},
            "summed": {"op": hvd.Sum},
            "passes": {"backward_passes_per_step": 2},
            "averaged weights": {
                "algorithm": hvd.algorithms.LocalSGD(
                    communication_interval=1, outer_lr=1, outer_momentum=0
                )
            },
            "bytes": {"algorithm": hvd.algorithms.ByteGrad()},
            "adasum": {"op": hvd.Adasum},
            "compressed": {"compression": hvd.Compression.onebit(min_bytes=0)},
        }
        model = torch.nn.ParameterDict({k: torch.full([4], float(hvd.rank())) for k in ways})
        optimizers = {
            name: hvd.DistributedOptimizer(torch.optim.SGD([model[name]], RATE, MOMENTUM), **way)
            for name, way in ways.items()
        }
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers["plain"], 0.5)
        odd = torch.arange(6).bfloat16().view(2, 3).T * (hvd.rank() == 0)

        def take_step(goal):
            # Not in the order of their making, and with no zero_grad before a step.
            for name, optimizer in reversed(optimizers.items()):
                passes = optimizer.backward_passes_per_step
                for _ in range(passes):
                    ((model[name] - torch.tensor(goal)).square().sum() / 2 / passes).backward()
            for optimizer in reversed(optimizers.values()):
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()

        state = hvd.elastic.TorchState(model, scheduler=scheduler, odd=[odd], step=0, **optimizers)
        run_scenario(hvd, state, take_step, die_if)
        assert state.odd[0].tolist() == [[0, 3], [1, 4], [2, 5]]
        assert (state.odd[0].dtype, state.odd[0].stride()) == (torch.bfloat16, (1, 3))
        return {name: weights.tolist() for name, weights in model.items()}

    first, *others = launch_scenario(body)
    assert others == [first] * 2
    np.testing.assert_allclose(first["plain"], simulated(RATE / 2 ** np.arange(6)), rtol=1e-5)
    np.testing.assert_allclose(first["summed"], simulated(summed=True), rtol=1e-5)
    np.testing.assert_allclose(first["passes"], simulated(), rtol=1e-5)
    np.testing.assert_allclose(first["bytes"], simulated(), rtol=0.02)
    for name in ("averaged weights", "compressed", "adasum"):
        np.testing.assert_allclose(first[name], simulated(), atol=1.5, err_msg=name)


@needs("tensorflow")
@pytest.mark.elastic
def test_a_tensorflow_graph_that_is_traced_once(launch_scenario, die_if):
    def body():
        import keras
        import tensorflow as tf

        import commlib.tensorflow as hvd

        hvd.init()
        dense, sparse = (tf.Variable(tf.fill([4], float(hvd.rank()))) for _ in range(2))
        optimizer = keras.optimizers.SGD(RATE, MOMENTUM)
        optimizer.build([dense, sparse])

        @tf.function(autograph=False)
        def take_step(goal):
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = tf.nn.l2_loss(dense - goal) + tf.nn.l2_loss(
                    tf.gather(sparse, range(4)) - goal
                )
            grads = tape.gradient(loss, [dense, sparse])
            assert isinstance(grads[1], tf.IndexedSlices)
            optimizer.apply([tf.convert_to_tensor(grad) for grad in grads])

        state = hvd.elastic.TensorFlowState([dense, sparse, *optimizer.variables], step=0)
        take_step.get_concrete_function(tf.TensorSpec([4]))
        traced = take_step.experimental_get_tracing_count()
        run_scenario(hvd, state, lambda goal: take_step(tf.constant(goal)), die_if)

        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            old = tf.compat.v1.get_variable("old", initializer=float(hvd.rank() + 1))
            session.run(old.initializer)
            hvd.elastic.TensorFlowState(session=session).sync()
            assert session.run(old) == 1
        assert take_step.experimental_get_tracing_count() == traced
        return dense.numpy(), sparse.numpy()

    results = launch_scenario(body, KERAS_BACKEND="tensorflow")
    np.testing.assert_allclose(results, [[simulated()] * 2] * 3, rtol=1e-5)


@needs("tensorflow")
@pytest.mark.elastic
def test_a_tensorflow_function_that_reads_the_size_and_the_rank(launch_scenario, die_if):
    def body():
        import tensorflow as tf

        import commlib.tensorflow as hvd

        hvd.init()
        weights, velocity = tf.Variable(tf.zeros(4)), tf.Variable(tf.zeros(4))

        @tf.function(autograph=False)
        def take_step(goal):
            own = hvd.allgather(goal[None])[hvd.rank()]
            gradient = hvd.allreduce(weights - own, op=hvd.Sum) / hvd.size()
            weights.assign_sub(RATE * velocity.assign(MOMENTUM * velocity + gradient))

        state = hvd.elastic.TensorFlowState([weights, velocity], step=0)
        run_scenario(hvd, state, lambda goal: take_step(tf.constant(goal)), die_if)
        return weights.numpy()

    np.testing.assert_allclose(launch_scenario(body), [simulated()] * 3, rtol=1e-5)


@needs("jax", "optax")
@pytest.mark.elastic
def test_a_jitted_step_that_donates_its_state(launch_scenario, die_if):
    def body():
        import functools

        import jax
        import optax

        import commlib.jax as hvd

        hvd.init()
        optimizer = hvd.DistributedOptimizer(optax.sgd(RATE, MOMENTUM))

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(weights, moments, goal):
            goals = hvd.allgather(goal[None])  # whose shape depends on the size
            updates, moments = optimizer.update(weights - goals[hvd.rank()], moments)
            return optax.apply_updates(weights, updates), moments

        def take_step(goal):
            state.weights, state.moments = step(state.weights, state.moments, goal)

        weights = jax.numpy.full(4, hvd.rank(), "float32")
        key = jax.random.key(hvd.rank())
        state = hvd.elastic.ObjectState(
            weights=weights, moments=optimizer.init(weights), key=key, step=0
        )
        run_scenario(hvd, state, take_step, die_if)
        assert state.key == jax.random.key(0)
        return np.asarray(state.weights)

    np.testing.assert_allclose(launch_scenario(body), [simulated()] * 3, rtol=1e-5)


@needs("keras")
@pytest.mark.elastic
@pytest.mark.parametrize(
    "backend", [pytest.param(x, marks=needs(x)) for x in ("tensorflow", "torch", "jax")]
)
def test_fit_resumes_in_the_middle_of_an_epoch(launch_scenario, die_if, backend):
    def body():
        if backend != "tensorflow":
            sys.modules["tensorflow"] = None  # as if it were not installed
        import keras

        import commlib.keras as hvd

        hvd.init()
        is_victim = hvd.rank() == 0
        start = keras.initializers.Constant(hvd.rank())
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(4, bias_initializer=start)])
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(RATE, MOMENTUM))
        model.compile(optimizer, lambda y, x: keras.ops.sum((x - y) ** 2, axis=-1) / 2)
        state = hvd.elastic.KerasState(model, batch=0, epoch=0)

        def before_batch(batch, logs):
            step = 3 * state.epoch + state.batch
            die_if(is_victim and step == 2)
            if step == 4:
                await_newcomer(hvd, state)

        callbacks = [
            hvd.elastic.CommitStateCallback(state, 2),
            hvd.elastic.UpdateBatchStateCallback(state),
            hvd.elastic.UpdateEpochStateCallback(state),
            keras.callbacks.LambdaCallback(on_train_batch_begin=before_batch),
        ]

        @hvd.elastic.run
        def train(state):
            class Batches(keras.utils.PyDataset):
                def __len__(self):
                    return 3

                def __getitem__(self, index):
                    return np.zeros([1, 1], "float32"), target(0, hvd.rank())[None]

            model.fit(Batches(), epochs=2 - state.epoch, callbacks=callbacks, verbose=0)

        train(state)
        return model.get_weights()[1], int(optimizer.iterations.numpy()), state.epoch, state.batch

    weights, velocity = np.zeros(4), np.zeros(4)
    for size in SIZES:
        velocity = MOMENTUM * velocity + weights - np.mean([target(0, r) for r in range(size)], 0)
        weights = weights - RATE * velocity
    for bias, *counts in launch_scenario(body, KERAS_BACKEND=backend):
        np.testing.assert_allclose(bias, weights, rtol=1e-5)
        assert counts == [6, 2, 0]
