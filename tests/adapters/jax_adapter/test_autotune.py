"""Autotuning finds the steps of a compiled optimizer."""

import numpy as np
from tuning import tuned_settings


def test_a_choice_is_made(on_jax):
    @on_jax
    def choices(rank):
        import jax
        import optax

        import commlib.jax as hvd

        def train(steps):
            optimizer = hvd.DistributedOptimizer(optax.sgd(1.0))
            grads = {"w": np.full(4, rank, "float32"), "b": np.float32(2 * rank)}
            update, state = jax.jit(optimizer.update), optimizer.init(grads)
            for _ in range(steps):
                updates, state = update(grads, state)
                assert (updates["w"].tolist(), updates["b"]) == ([-1] * 4, -2)
            jax.effects_barrier()

        return tuned_settings(train)

    assert choices[0] == "COMMLIB_FUSION_THRESHOLD=8388608"
