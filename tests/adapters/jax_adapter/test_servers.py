"""BytePS's API, with parameter servers."""

import numpy as np
import pytest
from serving import in_rank_order, servers

pytest.importorskip("optax")


def test_push_pull_and_both_modes_of_training(on_jax):
    @on_jax
    def _(rank):
        import jax
        import optax

        import commlib.jax as bps

        def trainer():
            optimizer = bps.DistributedOptimizer(optax.sgd(1 / 8))
            weights = jax.numpy.full(1, 64.0)

            def step(share):
                nonlocal weights
                updates, _ = optimizer.update(share * weights, optimizer.init(weights), weights)
                weights = optax.apply_updates(weights, updates)
                return weights.item()

            return step

        with servers():
            tree = {"x": jax.numpy.full(30_000, rank + 1.0)}
            for compression in bps.Compression.none, bps.Compression.onebit():
                total = bps.push_pull(tree, False, "tree", compression=compression)
                assert np.all(total["x"] == 6)
            assert trainer()(rank) == 56
        with servers(asynchronous=True):
            step = trainer()
            assert step(0) == 64
            bps.barrier()
            assert in_rank_order(rank, 3, lambda: step(1)) == [56, 48, 40][rank]
