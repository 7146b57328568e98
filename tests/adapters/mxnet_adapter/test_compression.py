"""Lossy compression in the trainer and the optimizer."""

import importlib
import pickle

import numpy as np
import pytest

from commlib.training.compression import Lossy

mx = pytest.importorskip("mxnet", reason="MXNet has an environment of its own: make test-mxnet")
hvd = importlib.import_module("commlib.mxnet")


def slope(rank):
    return np.random.default_rng(rank).standard_normal(20_000, np.float32)


def after_three_steps(rank):
    reference, comm = Lossy.onebit(), hvd.global_process_set.negotiator().comm
    return -sum(reference.allreduce(comm, slope(rank)) for _ in range(3))


def test_the_trainer(on_mxnet):
    @on_mxnet
    def _(rank):
        weight = mx.gluon.Parameter("weight", shape=20_000, init="zeros")
        weight.initialize()
        compression = hvd.Compression.onebit()
        trainer = hvd.DistributedTrainer([weight], "sgd", {"learning_rate": 1}, compression)
        for _ in range(3):
            with mx.autograd.record():
                loss = weight.data() * mx.nd.array(slope(rank))
            loss.backward()
            trainer.step(1)
        np.testing.assert_array_equal(weight.data().asnumpy(), after_three_steps(rank))


def test_the_optimizer_whose_pickle_has_no_residuals(on_mxnet):
    @on_mxnet
    def _(rank):
        sgd = mx.optimizer.SGD(learning_rate=1)
        optimizer = hvd.DistributedOptimizer(sgd, compression=hvd.Compression.onebit())
        for _ in range(2):
            weight = mx.nd.zeros(20_000)
            for _ in range(3):
                optimizer.update(0, weight, mx.nd.array(slope(rank)), None)
            np.testing.assert_array_equal(weight.asnumpy(), after_three_steps(rank))
            optimizer = pickle.loads(pickle.dumps(optimizer))


def test_bf16(on_mxnet):
    @on_mxnet
    def _(rank):
        sgd, weight = mx.optimizer.SGD(learning_rate=1), mx.nd.zeros(2)
        optimizer = hvd.DistributedOptimizer(sgd, compression=hvd.Compression.bf16)
        optimizer.update(0, weight, mx.nd.array([2.0**100, 1 + 2.0**-10]), None)
        assert weight.asnumpy().tolist() == [-(2.0**100), -1]
