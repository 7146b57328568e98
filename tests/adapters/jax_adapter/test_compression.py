"""Compression of an Optax optimizer's gradients."""

import importlib

import numpy as np
import pytest

from commlib.training.compression import Lossy

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
hvd = importlib.import_module("commlib.jax")
jnp = jax.numpy


def test_residuals_last_from_one_jitted_step_to_the_next(on_jax):
    @on_jax
    def _(rank):
        rng = np.random.default_rng(rank)
        grads = {"w": rng.standard_normal((200, 100), np.float32), "b": np.float32([rank])}
        optimizer = hvd.DistributedOptimizer(optax.sgd(1), compression=hvd.Compression.onebit())
        state, update = optimizer.init(grads), jax.jit(optimizer.update)
        reference, comm = Lossy.onebit(), hvd.global_process_set.negotiator().comm
        for _ in range(3):
            updates, state = update(grads, state)
            hvd.barrier()
            np.testing.assert_array_equal(updates["w"], -reference.allreduce(comm, grads["w"]))
            assert updates["b"].tolist() == [-1]


def test_sixteen_bits_and_bad_uses(on_jax):
    @on_jax
    def _(rank):
        def reduced(x, compression, **options):
            reduction = hvd.allreduce_gradients(compression=compression, **options)
            return reduction.update({"w": x}, optax.EmptyState())[0]["w"]

        x = jnp.array([1 + 2.0**-9 + 2.0**-12])
        assert reduced(x, hvd.Compression.fp16).tolist() == [1 + 2.0**-9]
        assert reduced(x, hvd.Compression.bf16).tolist() == [1]
        assert reduced(x, hvd.Compression.bf16).dtype == jnp.float32
        with pytest.raises(TypeError, match=r"gradients\['w'\] is int32"):
            reduced(jnp.array([1]), hvd.Compression.onebit())
        with pytest.raises(ValueError, match="dtype or compression, not both"):
            reduced(x, hvd.Compression.onebit(), dtype=jnp.float16)
