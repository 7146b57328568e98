"""Optax, the example, and a GPU."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gpus import require_gpu
from harness import DEADLINE

import commlib
from commlib.bench.worker.sharing import share_gpu

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
hvd = importlib.import_module("commlib.jax")
jnp = jax.numpy

EXAMPLE = Path(__file__).parents[3] / "examples" / "jax_digits.py"


def train(optimizer, rank=0, size=1, start=lambda params: params):
    """Return the weights after some steps on this rank's share of each batch."""
    rng = np.random.default_rng(0)
    batches = rng.normal(size=(5, 24, 9)).astype(np.float32)
    rng = np.random.default_rng(rank)
    shapes = {"hidden": (8, 16), "bias": (16,), "out": (16,)}
    params = start({k: rng.normal(size=s).astype(np.float32) for k, s in shapes.items()})

    def loss(p, batch):
        return jnp.mean(
            (jnp.tanh(batch[:, 1:] @ p["hidden"] + p["bias"]) @ p["out"] - batch[:, 0]) ** 2
        )

    @jax.jit
    def step(params, state, batch):
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    with jax.default_matmul_precision("highest"):
        for batch in batches:
            params, state = step(params, state, batch[rank::size])
    return params


def clipped_adam():
    return optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.05))


def assert_like_one_process(weights, optimizer):
    for name, expected in train(optimizer).items():
        np.testing.assert_allclose(weights[0][name], expected, atol=1e-5)
        for others in weights[1:]:
            np.testing.assert_array_equal(others[name], weights[0][name])


def test_ranks_reach_the_weights_of_one_process(on_jax):
    @on_jax
    def weights(rank):
        optimizer = hvd.DistributedOptimizer(clipped_adam())
        return jax.device_get(train(optimizer, rank, 3, hvd.broadcast))

    assert_like_one_process(weights, clipped_adam())


def test_the_transformation_in_a_chain(on_jax):
    @on_jax
    def weights(rank):
        optimizer = optax.chain(hvd.allreduce_gradients(hvd.Sum), optax.sgd(0.01))
        return jax.device_get(train(optimizer, rank, 3, hvd.broadcast))

    assert_like_one_process(weights, optax.sgd(0.03))


@pytest.mark.parametrize("is_jitted", [False, True])
def test_adasum_combines_the_steps_of_the_ranks_own_optimizers(on_jax, is_jitted):
    @on_jax
    def _(rank):
        optimizer = hvd.DistributedOptimizer(optax.adam(1.0), op=hvd.Adasum)
        update = jax.jit(optimizer.update) if is_jitted else optimizer.update
        # Adam's first step is the gradient's sign. Those of ranks 0 and 1 are orthogonal.
        params, gradient = jnp.zeros(2), jnp.array([[3.0, 1.0], [2.0, -1.0], [0.0, 0.0]][rank])
        for given in (params, None):
            updates, _ = update(gradient, optimizer.init(params), given)
            np.testing.assert_allclose(updates, [-2, 0], atol=1e-4)


def test_the_optimizer_keeps_its_state_and_extra_arguments(on_jax):
    @on_jax
    def _(rank):
        inner = optax.GradientTransformationExtraArgs(
            lambda params: "state", lambda g, state, params, *, by: (g * by + params, state)
        )
        optimizer = hvd.DistributedOptimizer(inner)
        assert optimizer.update(2.0 * rank, optimizer.init(0), 1, by=10) == (21, "state")


def test_gradients_can_be_sent_in_a_narrower_type(on_jax):
    @on_jax
    def _(rank):
        reduction = hvd.allreduce_gradients(hvd.Sum, dtype=jnp.bfloat16)
        gradients = {"real": jnp.float32(1 + 2**-12), "count": jnp.int32(1001)}
        result, _ = reduction.update(gradients, reduction.init(None))
        assert result == {"real": 3, "count": 3003}
        assert result["real"].dtype == np.float32


def test_bad_arguments():
    with pytest.raises(TypeError, match="must be an Optax GradientTransformation"):
        hvd.DistributedOptimizer(optax.sgd)
    with pytest.raises(ValueError, match="dtype must be a floating-point type"):
        hvd.allreduce_gradients(dtype=jnp.int8)


def test_the_example_learns():
    pytest.importorskip("sklearn", reason="the example's data comes with scikit-learn")
    command = [sys.executable, "-m", "commlib", "run", "-n", "2", sys.executable, EXAMPLE]
    output = subprocess.check_output(command, text=True, timeout=170)
    (accuracy,) = re.findall(r"accuracy ([\d.]+)%", output)
    assert float(accuracy) > 95


@pytest.mark.gpu
def test_training_on_gpus():
    def on_a_gpu():
        hvd.init()
        try:
            gpus = jax.devices("gpu")
        except RuntimeError:
            return None
        if len(gpus) < hvd.size():
            share_gpu()
        gpu = gpus[hvd.local_rank() % len(gpus)]
        optimizer = hvd.DistributedOptimizer(clipped_adam())
        weights = train(optimizer, hvd.rank(), 2, lambda p: hvd.broadcast(jax.device_put(p, gpu)))
        assert weights["out"].devices() == {gpu}
        return jax.device_get(weights)

    require_gpu()
    import cloudpickle

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    weights = commlib.run(on_a_gpu, 2, timeout=DEADLINE)
    if weights[0] is None:
        pytest.skip("this JAX has no CUDA support")
    assert_like_one_process(weights, clipped_adam())
