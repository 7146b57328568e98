"""BytePS's API, with parameter servers and without."""

import contextlib

import numpy as np
import pytest
from serving import in_rank_order, servers

pytest.importorskip("mxnet")


def only(array):
    return np.unique(array.asnumpy()).item()


def new_weight(mx, value):
    params = mx.gluon.ParameterDict()
    params.get("weight", shape=(30_000,), init=mx.init.Constant(value)).initialize()
    return params, params["weight"]


def step(mx, trainer, weight, share=1):
    with mx.autograd.record():
        loss = share * (weight.data() ** 2).sum() / 2
    loss.backward()
    trainer.step(1)
    return only(weight.data())


@pytest.mark.parametrize("served", [True, False])
def test_push_pull(on_mxnet, served):
    @on_mxnet
    def _(rank):
        import mxnet as mx

        import commlib.mxnet as bps

        with servers() if served else contextlib.nullcontext():
            x, kinds = mx.nd.full(30_000, rank + 1), bps.Compression
            for compression in (kinds.none, kinds.fp16, kinds.bf16, kinds.onebit()):
                assert only(bps.push_pull(x, False, "x", compression=compression)) == 6
            bps.byteps_declare_tensor("signs", byteps_compressor_type="onebit")
            assert only(bps.push_pull(-x, name="signs")) == -1
            bps.byteps_declare_tensor("x")
            bps.byteps_push_pull(x, version=0, priority=-1, name="x", is_average=True)
            assert only(x) == 2


def test_the_trainer_broadcasts_and_takes_compression_params(on_mxnet):
    @on_mxnet
    def _(rank):
        import mxnet as mx

        import commlib.mxnet as bps

        with servers():
            params, weight = new_weight(mx, 64 + 8 * rank)
            trainer = bps.DistributedTrainer(params, "sgd", {"learning_rate": 1 / 8})
            assert step(mx, trainer, weight) == 64 - 72 / 8

            params, weight = new_weight(mx, 64)
            given = {"learning_rate": 1 / 8, "momentum": 0.5}
            wanted = {"compressor": "onebit", "scaling": True, "momentum": "nesterov"}
            trainer = bps.DistributedTrainer(params, "sgd", given, compression_params=wanted)
            # Nesterov's first step is 1.5 gradients, and the optimizer has no momentum of its own.
            assert step(mx, trainer, weight) == pytest.approx(52)
            assert step(mx, trainer, weight) == pytest.approx(52 - (52 + (32 + 52) / 2) / 8)
            assert "momentum" in given


def test_the_asynchronous_mode(on_mxnet):
    @on_mxnet
    def _(rank):
        import mxnet as mx

        import commlib.mxnet as bps

        with servers(asynchronous=True):
            params, weight = new_weight(mx, 64)
            trainer = bps.DistributedTrainer(params, "sgd", {"learning_rate": 1 / 8})
            step(mx, trainer, weight, 0)
            bps.barrier()
            assert in_rank_order(rank, 3, lambda: step(mx, trainer, weight)) == [56, 48, 40][rank]

            optimizer = bps.DistributedOptimizer(mx.optimizer.SGD(learning_rate=1))
            x, ones = mx.nd.zeros(5), mx.nd.ones(5)
            optimizer.update(0, x, 0 * ones, None)
            bps.barrier()
            in_rank_order(rank, 3, lambda: optimizer.update(0, x, ones, None))
            assert only(x) == -(rank + 1)
