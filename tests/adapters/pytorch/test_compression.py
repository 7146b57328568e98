"""Lossy compression in the optimizer, and as a hook of DDP."""

import copy

import numpy as np
import pytest

import commlib
from commlib.training.compression import Lossy

torch = pytest.importorskip("torch")
hvd = pytest.importorskip("commlib.torch")
nn = torch.nn


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 160), nn.Tanh(), nn.Linear(160, 120))


def backward(model, rank, step=0, scale=1.0):
    x = np.random.default_rng([rank, step]).standard_normal((4, 128), np.float32)
    (model(torch.tensor(x)).square().mean() * scale).backward()


def distributed(model, compression, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression, **options)


def train(model, optimizer, rank, steps):
    for step in steps:
        optimizer.zero_grad()
        backward(model, rank, step)
        optimizer.step()
    return torch.cat([p.detach().flatten() for p in model.parameters()]).cpu().numpy()


def by_hand(compressor, rank, steps):
    """The weights, if each gradient goes through the compressor's own allreduce."""
    model, comm = network(), hvd.global_process_set.negotiator().comm
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def reduce(*_):
        for name, p in model.named_parameters():
            p.grad.copy_(torch.tensor(compressor.allreduce(comm, p.grad.cpu().numpy(), name=name)))

    optimizer.register_step_pre_hook(reduce)
    return train(model, optimizer, rank, steps)


def test_the_optimizer_compresses_with_error_feedback(everywhere):
    @everywhere
    def weights(rank):
        expected = by_hand(Lossy.topk(0.01, momentum=0.5), rank, range(3))
        model = network()
        optimizer = distributed(model, hvd.Compression.topk(0.01, momentum=0.5), groups=2)
        weights = train(model, optimizer, rank, range(3))
        np.testing.assert_allclose(weights, expected, atol=1e-7)
        assert model[0].weight.grad.count_nonzero() == 205
        return weights.tobytes()

    assert len(set(weights)) == 1


def test_bf16_keeps_the_range(on_cpus):
    @on_cpus
    def _(rank):
        weight = nn.Parameter(torch.zeros(2))
        sgd = torch.optim.SGD([weight], lr=1)
        optimizer = hvd.DistributedOptimizer(sgd, compression=hvd.Compression.bf16)
        (weight * torch.tensor([2.0**100, 1 + 2.0**-10])).sum().backward()
        optimizer.step()
        assert weight.tolist() == [-(2.0**100), -1]


def test_a_checkpoint_resumes_with_the_same_bits(on_cpus):
    @on_cpus
    def _(rank):
        model, compression = network(), hvd.Compression.randomk(0.1)
        optimizer = distributed(model, compression)
        train(model, optimizer, rank, range(2))
        weights, state = copy.deepcopy(model.state_dict()), compression.state_dict()
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
        np.testing.assert_equal(compression.state_dict(), state)
        expected = train(model, optimizer, rank, range(2, 4))

        model, compression = network(), hvd.Compression.randomk(0.1)
        model.load_state_dict(weights)
        compression.load_state_dict(state)
        resumed = train(model, distributed(model, compression), rank, range(2, 4))
        np.testing.assert_array_equal(resumed, expected)


def test_optimizers_can_share_a_compressor(on_cpus):
    @on_cpus
    def _(rank):
        expected, shared = by_hand(Lossy.onebit(), rank, range(2)), hvd.Compression.onebit()
        for model in network(), network():
            weights = train(model, distributed(model, shared), rank, range(2))
            np.testing.assert_allclose(weights, expected, atol=1e-7)


def test_loss_scaling_skips_the_step_on_every_rank(on_cpus):
    @on_cpus
    def _(rank):
        model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=4)
        optimizer = distributed(model, hvd.Compression.topk(0.01))
        for is_spoilt in (True, False):
            before = model[0].weight.detach().clone()
            optimizer.zero_grad()
            factor = np.inf if is_spoilt and rank == 1 else 1.0
            backward(model, rank, scale=scaler.scale(torch.tensor(factor)))
            optimizer.synchronize()
            with optimizer.skip_synchronize():
                scaler.step(optimizer)
            scaler.update()
            assert torch.equal(model[0].weight, before) == is_spoilt
            assert model[0].weight.isfinite().all()
        assert scaler.get_scale() == 2


def test_a_rank_that_has_joined_still_sums_its_shard(everywhere):
    @everywhere
    def _(rank):
        weight = nn.Parameter(torch.zeros(3 * 512))
        compression = hvd.Compression.topk(3, min_bytes=0)
        sgd = torch.optim.SGD([weight], lr=1)
        optimizer = hvd.DistributedOptimizer(sgd, compression=compression, op=hvd.Sum)
        # In the second step two values reach rank 0, which has joined, and can pass on only one.
        for value in [0, rank, 0][: 3 if rank else 1]:
            optimizer.zero_grad()
            (weight[rank] * value).backward()
            optimizer.step()
        hvd.join()
        assert rank == 0 or weight[:4].tolist() == [0, -1, -2, 0]


def test_a_single_rank_applies_the_momentum_and_compresses_nothing(on_cpus):
    @on_cpus
    def _(rank):
        alone = [hvd.add_process_set([each]) for each in range(3)][rank]
        model, plain = network(), network()
        optimizer = distributed(model, hvd.Compression.onebit(momentum=0.9), process_set=alone)
        nesterov = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9, nesterov=True)
        expected = train(plain, nesterov, rank, range(3))
        np.testing.assert_allclose(train(model, optimizer, rank, range(3)), expected, atol=1e-7)


def test_bad_uses_are_named(on_cpus):
    @on_cpus
    def _(rank):
        model = network()
        with pytest.raises(ValueError, match=r"onebit\(\) needs Average or Sum, not Adasum"):
            distributed(model, hvd.Compression.onebit(), op=hvd.Adasum)
        with pytest.raises(TypeError, match="with its parentheses"):
            distributed(model, hvd.Compression.onebit)
        with pytest.raises(TypeError, match="pass it to an optimizer"):
            hvd.allreduce(torch.ones(3), compression=hvd.Compression.onebit())
        compression = [hvd.Compression.none, hvd.Compression.topk(5), hvd.Compression.minmax()]
        optimizer = distributed(model, compression[rank])
        with pytest.raises(commlib.MismatchError, match=r"(?s)=topk, k=5.*rank 2 .*=minmax"):
            train(model, optimizer, rank, range(1))


def test_flushing_subnormals_changes_no_bit(on_cpus):
    @on_cpus
    def results(rank):
        x = np.linspace(-1e-39, 1e-39, 20_000).astype(np.float32)
        comm = hvd.global_process_set.negotiator().comm
        torch.set_flush_denormal(rank == 1)
        try:
            return Lossy.minmax(error_feedback=False).allreduce(comm, x)
        finally:
            torch.set_flush_denormal(False)

    assert len({result.tobytes() for result in results}) == 1
    assert results[0][-1] == pytest.approx(1e-39, rel=0.01, abs=0)


@pytest.mark.parametrize("backend", ["gloo", "commlib"])
def test_the_hook_of_ddp(on_cpus, tmp_path, backend):
    if backend == "commlib":
        pytest.importorskip("torch", "2.7", reason="the back end needs PyTorch 2.7")

    @on_cpus
    def _(rank):
        import os
        from unittest import mock

        import torch.distributed as dist

        from commlib.torch.ddp import compression_hook

        def train_with(state):
            model = nn.parallel.DistributedDataParallel(network(), bucket_cap_mb=0.05)
            model.register_comm_hook(state, compression_hook)
            return train(model, torch.optim.SGD(model.parameters(), lr=0.1), rank, range(3))

        expected = by_hand(Lossy.onebit(), rank, range(3))
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            dist.init_process_group(backend, f"file://{tmp_path}/store", rank=rank, world_size=3)
        try:
            np.testing.assert_allclose(train_with(hvd.Compression.onebit()), expected, atol=1e-7)
            with pytest.raises(RuntimeError, match=r"(?s)ranks disagree.*k=1,.*k=2,"):
                train_with((hvd.Compression.topk(1 + rank), hvd.global_process_set))
            with pytest.raises(TypeError, match="PyTorch has fp16_compress_hook"):
                train_with(hvd.Compression.fp16)
        finally:
            dist.destroy_process_group()
