"""The replica check, eager and traced."""

import importlib

import numpy as np
import pytest

from commlib import DivergenceError

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
hvd = importlib.import_module("commlib.jax")
jnp = jax.numpy


def start(seed):
    return {"w": np.random.default_rng(seed).normal(size=(4, 3)).astype(np.float32), "b": 0.5}


def stepper(optimizer, wrap=jax.jit, passes_params=True):
    def step(params, x):
        gradients = jax.grad(lambda p: jnp.mean((x @ p["w"] + p["b"]) ** 2))(params)
        given = params if passes_params else None
        updates, _ = optimizer.update(gradients, optimizer.init(params), given)
        return optax.apply_updates(params, updates)

    step = wrap(step)

    def train(params, steps):
        for _ in range(steps):
            params = jax.block_until_ready(step(params, np.float32([hvd.rank(), 1, 0, -1])))
        jax.effects_barrier()
        return params

    return train


def raises(message):
    return pytest.raises(jax.errors.JaxRuntimeError, match=f"DivergenceError: .*{message}")


def test_weights_that_nobody_broadcast(on_jax):
    @on_jax
    def _(rank):
        message = r"params\['w'\].* on ranks 0, 2; .* on rank 1"
        for optimizer in (
            hvd.DistributedOptimizer(optax.sgd(0.01)),
            optax.chain(
                hvd.allreduce_gradients(compression=hvd.Compression.onebit()), optax.sgd(0.01)
            ),
        ):
            train = stepper(optimizer)
            params = train(start(rank % 2), 9)
            with raises(message):
                train(params, 1)
            hvd.barrier()
        train = stepper(hvd.DistributedOptimizer(optax.sgd(0.01)), wrap=lambda step: step)
        with pytest.raises(DivergenceError, match=message):
            train(start(rank % 2), 10)


def test_a_late_broadcast_passes_and_a_later_corruption_does_not(on_jax):
    @on_jax
    def _(rank):
        train = stepper(hvd.DistributedOptimizer(optax.sgd(0.001)))
        params = train(hvd.broadcast(train(start(rank), 1)), 10)
        params["w"] = params["w"].at[3, 1].add(0.01 * (rank == 2))
        with raises(r"element \[3, 1\] .* on rank 2"):
            train(params, 200)
        hvd.barrier()


def test_learning_rates_that_differ_show_without_the_parameters(on_jax):
    @on_jax
    def _(rank):
        train = stepper(
            hvd.DistributedOptimizer(optax.sgd(0.01 + 0.01 * rank)), passes_params=False
        )
        with raises(r"updates\['b'\]"):
            train(start(0), 10)
        hvd.barrier()


def test_steps_can_be_scanned_mapped_and_differentiated(on_jax):
    @on_jax
    def _(rank):
        def final(optimizer, weight, target):
            def step(weight, _):
                updates, _ = optimizer.update(weight - target, optimizer.init(weight), weight)
                return weight + updates, None

            return jax.lax.scan(step, weight, length=12)[0]

        optimizer, weights = hvd.DistributedOptimizer(optax.sgd(0.1)), jnp.arange(2.0)
        values, slopes = jax.vmap(jax.value_and_grad(lambda x: final(optimizer, x, rank)))(weights)
        np.testing.assert_allclose(values, 1 + (weights - 1) * 0.9**12, rtol=1e-5)
        np.testing.assert_allclose(slopes, 0.9**12, rtol=1e-5)


def test_an_optimizer_that_is_made_in_a_step_that_only_one_rank_traces_again(on_jax):
    @on_jax
    def _(rank):
        @jax.jit
        def step(weight, rows):
            optimizer = hvd.DistributedOptimizer(optax.sgd(1), name="made in a trace")
            return weight + optimizer.update(rows.mean(), optimizer.init(weight), weight)[0]

        weight = jnp.float32(rank)
        for number in range(9):
            weight = step(weight, np.ones(1 + (rank == 1) * (number % 2)))
        assert weight == rank - 9
        with raises("it is -9 on rank 0"):
            step(weight, np.ones(1)).block_until_ready()
        hvd.barrier()
