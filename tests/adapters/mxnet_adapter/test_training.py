"""Ranks reach the weights that plain MXNet reaches in one process, on the whole batch."""

import importlib
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from commlib import DivergenceError, MismatchError

mx = pytest.importorskip("mxnet", reason="MXNet has an environment of its own: make test-mxnet")
hvd = importlib.import_module("commlib.mxnet")

EXAMPLE = Path(__file__).parents[3] / "examples" / "mxnet_digits.py"
SGD = {"learning_rate": 0.05, "momentum": 0.9, "wd": 0.01}


def batches(rank=0, size=1):
    rng = np.random.default_rng(0)
    for _ in range(4):
        x, y = rng.normal(size=(12, 1, 5, 5)), rng.normal(size=(12, 1))
        yield mx.nd.array(x[rank::size]), mx.nd.array(y[rank::size])


def network(seed, width=8):
    """The shapes of its weights are inferred in the first forward pass."""
    mx.random.seed(seed)
    net = mx.gluon.nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(mx.gluon.nn.Conv2D(16, 3), mx.gluon.nn.Dense(width, "tanh"), mx.gluon.nn.Dense(1))
    net.initialize(mx.init.Xavier())
    net[0].bias.grad_req = "null"
    net.hybridize()
    return net


def weights_of(net):
    return {name: param.data().asnumpy() for name, param in net.collect_params().items()}


def train(net, trainer, rank=0, size=1):
    for x, y in batches(rank, size):
        with mx.autograd.record():
            loss = mx.gluon.loss.L2Loss()(net(x), y)
        loss.backward()
        trainer.step(len(x))
    return weights_of(net)


def alone(seed=0, rank=0, size=1):
    net = network(seed)
    return train(net, mx.gluon.Trainer(net.collect_params(), "sgd", SGD), rank, size)


def assert_close(weights, expected, tolerance=1e-5):
    assert weights[0].keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(weights[0][name], expected[name], atol=tolerance)
        for others in weights[1:]:
            np.testing.assert_array_equal(others[name], weights[0][name])


@pytest.mark.parametrize("is_trainer", [True, False])
def test_weights_that_differ_are_noticed_at_the_tenth_step(on_mxnet, is_trainer):
    @on_mxnet
    def _(rank):
        def trainer_of(net):
            if is_trainer:
                return hvd.DistributedTrainer(net.collect_params(), "sgd")
            optimizer = hvd.DistributedOptimizer(mx.optimizer.create("sgd"))
            return mx.gluon.Trainer(net.collect_params(), optimizer, kvstore=None)

        for is_broadcast in (True, False):
            net = network(rank % 2)
            trainer = trainer_of(net)
            train(net, trainer, rank, 3)
            if is_broadcast:
                hvd.broadcast_parameters(net.collect_params())
            train(net, trainer, rank, 3)
            if is_broadcast:
                train(net, trainer, rank, 3)
        with pytest.raises(DivergenceError, match="net_conv0_weight") as caught:
            train(net, trainer, rank, 3)
        assert caught.value.ranks == [1]


@pytest.mark.parametrize(
    "options", [{}, {"num_groups": 2, "gradient_predivide_factor": 8, "prefix": "a"}]
)
def test_trainer(on_mxnet, options):
    @on_mxnet
    def weights(rank):
        net = network(rank)
        hvd.broadcast_parameters(net.collect_params())
        return train(
            net, hvd.DistributedTrainer(net.collect_params(), "sgd", SGD, **options), rank, 3
        )

    assert_close(weights, alone())


def test_compression(on_mxnet):
    @on_mxnet
    def weights(rank):
        net = network(0)
        trainer = hvd.DistributedTrainer(net.collect_params(), "sgd", SGD, hvd.Compression.fp16)
        weights = train(net, trainer, rank, 3)
        gradient = net[1].weight.grad().asnumpy()
        assert gradient.dtype == np.float32
        assert np.array_equal(gradient, gradient.astype(np.float16))
        return weights

    assert_close(weights, alone(), 2e-3)


def test_a_rank_outside_the_process_set_trains_alone(on_mxnet):
    @on_mxnet
    def weights(rank):
        pair, net = hvd.add_process_set([0, 1]), network(0)
        trainer = hvd.DistributedTrainer(net.collect_params(), "sgd", SGD, process_set=pair)
        weights = train(net, trainer, rank % 2, 2)
        hvd.remove_process_set(pair)
        return weights

    assert_close(weights[:2], alone())
    assert_close(weights[2:], alone(0, 0, 2))


def test_optimizer_in_a_plain_trainer_and_its_checkpoint(on_mxnet):
    @on_mxnet
    def weights(rank):
        net, inner = network(0), mx.optimizer.SGD(**SGD)
        optimizer = pickle.loads(pickle.dumps(hvd.DistributedOptimizer(inner, num_groups=2)))
        assert optimizer.learning_rate == SGD["learning_rate"]
        return train(net, mx.gluon.Trainer(net.collect_params(), optimizer), rank, 3)

    assert_close(weights, alone())


def fit_module(seed, wrap=lambda optimizer: optimizer, share=lambda params: None, rank=0, size=1):
    mx.random.seed(seed)
    output = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, name="dense")
    module = mx.mod.Module(mx.sym.LinearRegressionOutput(output, name="y"), label_names=["y_label"])
    rows = 12 // size
    module.bind([("data", (rows, 1, 5, 5))], [("y_label", (rows, 1))])
    module.init_params()
    params, auxiliary = module.get_params()
    share(params)
    module.set_params(params, auxiliary)
    module.init_optimizer(None, wrap(mx.optimizer.Adam(rescale_grad=1 / rows)))
    for x, y in batches(rank, size):
        module.forward_backward(mx.io.DataBatch([x], [y]))
        module.update()
    return {name: value.asnumpy() for name, value in module.get_params()[0].items()}


def test_optimizer_in_a_module(on_mxnet):
    @on_mxnet
    def weights(rank):
        return fit_module(rank, hvd.DistributedOptimizer, hvd.broadcast_parameters, rank, 3)

    assert_close(weights, fit_module(0))


def test_only_the_root_has_its_weights_yet(on_mxnet):
    def initialized(net):
        net(mx.nd.ones((1, 1, 5, 5)))
        return weights_of(net)

    @on_mxnet
    def weights(rank):
        net = network(rank)
        if rank == 1:
            initialized(net)
        with pytest.raises(MismatchError, match="rank 1 has the parameter 'net_conv0_weight'"):
            hvd.broadcast_parameters(net.collect_params(), root_rank=0)
        hvd.broadcast_parameters(net.collect_params(), root_rank=1)
        return initialized(net)

    assert_close(weights, initialized(network(1)), 0)


def test_a_mismatch_names_the_parameter(on_mxnet):
    @on_mxnet
    def _(rank):
        net = network(0, width=8 + rank // 2)
        with pytest.raises(MismatchError, match=r"rank 2 .*'net_dense\d_(weight|bias)' float32"):
            train(net, hvd.DistributedTrainer(net.collect_params(), "sgd"))
        with pytest.raises(MismatchError, match="'net_dense0_bias'"):
            hvd.broadcast_parameters(net.collect_params())
        assert hvd.allgather_object(rank) == [0, 1, 2]


def test_bad_arguments():
    params, wrapped = network(0).collect_params(), hvd.DistributedOptimizer(mx.optimizer.SGD())
    with pytest.warns(UserWarning, match="averages gradients itself"):
        assert type(hvd.DistributedTrainer(params, wrapped).optimizer) is mx.optimizer.SGD
    with pytest.raises(ValueError, match="gradient_predivide_factor"):
        hvd.DistributedTrainer(params, "sgd", gradient_predivide_factor=0)
    with pytest.raises(TypeError, match="optimizer must be"):
        hvd.DistributedOptimizer("sgd")
    with pytest.raises(ValueError, match="params must be a dict"):
        hvd.broadcast_parameters([])


def test_the_example_learns():
    command = [sys.executable, "-m", "commlib", "run", "-n", "2", sys.executable, EXAMPLE]
    output = subprocess.check_output(command, text=True, timeout=170)
    (accuracy,) = re.findall(r"accuracy ([\d.]+)%", output)
    assert float(accuracy) > 95
