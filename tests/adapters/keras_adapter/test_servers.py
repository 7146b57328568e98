"""BytePS's API, with parameter servers."""

import numpy as np
import pytest
from serving import in_rank_order, servers


@pytest.mark.thorough
def test_push_pull_and_both_modes_of_training(on_keras):
    @on_keras
    def _(keras, bps, rank):
        def new_model():
            start = keras.initializers.Constant(64)
            layer = keras.layers.Dense(1, use_bias=False, kernel_initializer=start)
            model = keras.Sequential([keras.Input([1]), layer])
            model.compile(bps.DistributedOptimizer(keras.optimizers.SGD(1 / 16)), "mse")
            return model

        def step(model, x):
            model.train_on_batch(np.full((1, 1), x, "float32"), np.zeros((1, 1), "float32"))
            return model.get_weights()[0].item()

        with servers(("",)):
            x = np.full(30_000, rank + 1, "float32")
            for compression in (
                bps.Compression.none,
                bps.Compression.fp16,
                bps.Compression.onebit(),
            ):
                total = bps.push_pull(x, "x", False, compression=compression)
                assert np.all(keras.ops.convert_to_numpy(total) == 3)
            assert step(new_model(), rank) == 60
        with servers(("",), asynchronous=True):
            model = new_model()
            assert step(model, 0) == 64
            bps.barrier()
            assert in_rank_order(rank, 2, lambda: step(model, 1)) == [56, 48][rank]
