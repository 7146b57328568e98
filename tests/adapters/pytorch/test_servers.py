"""BytePS's API, with parameter servers and without."""

import contextlib
import copy
import itertools
import os
from unittest import mock

import pytest
from serving import count_pieces, in_rank_order, servers

from commlib import CommError, Communicator, MismatchError

pytest.importorskip("torch")


@pytest.mark.parametrize("served", [True, False])
def test_every_form_of_push_pull(everywhere, served):
    @everywhere
    def _(rank):
        import torch

        import commlib.torch as bps

        with servers() if served else contextlib.nullcontext():
            bps.declare("x")
            x, ones = torch.full((300, 100), rank + 1.0), torch.ones(300, 100)
            assert torch.equal(bps.push_pull(x, name="x"), 2 * ones)
            assert torch.equal(bps.push_pull(x.bfloat16(), False, "x", 0, 5), 6 * ones.bfloat16())
            for compression in (
                bps.Compression.none,
                bps.Compression.fp16,
                bps.Compression.onebit(),
            ):
                options = {"average": False, "compression": compression}
                assert torch.equal(bps.push_pull(x, name="x", **options), 6 * ones)
                y, z = x.clone(), x.clone()
                first = bps.push_pull_async(x, name="first", priority=-1, **options)
                second = bps.push_pull_async_inplace(y, name="second", **options)
                assert bps.push_pull_inplace(z, name="third", **options) is z
                assert bps.synchronize(second) is y
                assert all(torch.equal(each, 6 * ones) for each in (bps.synchronize(first), y, z))
            assert torch.equal(x, (rank + 1) * ones)

            bps.declare("signs", byteps_compressor_type="onebit")
            assert torch.equal(bps.push_pull(-x, name="signs"), -ones)
            (bps.push_pull(x.requires_grad_(), name="x") * rank).sum().backward()
            assert torch.equal(x.grad, ones)
            with pytest.raises(MismatchError if rank else ValueError, match="needs a name"):
                bps.push_pull(x, compression=bps.Compression.none if rank else compression)
            assert torch.equal(bps.push_pull(ones), ones)


@pytest.mark.parametrize("everywhere", ["imitated gpu"], indirect=True)
def test_a_sum_that_was_aborted_on_a_gpu_is_not_pushed(everywhere):
    @everywhere
    def _(rank):
        import torch

        import commlib.torch as bps

        # A host's workers sum among themselves only if there is another host.
        place = {"COMMLIB_TRANSPORT": "auto", "COMMLIB_HOST_ID": f"host{rank // 2}"}
        with mock.patch.dict(os.environ, place), servers():
            sent, abort = count_pieces(), CommError("aborted on the GPU")
            with (
                mock.patch.object(Communicator, "_await_device", side_effect=abort),
                pytest.raises(CommError),
            ):
                bps.push_pull(torch.ones(300, 100), name="x")
            assert rank == 2 or not sent


def model_and_data(torch):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(200, 100), torch.nn.Tanh(), torch.nn.Linear(100, 1))
    return model, torch.randn(4, 3, 8, 200)  # by step and by rank


def assert_close(torch, model, expected):
    torch.testing.assert_close(list(model.parameters()), list(expected.parameters()))


def test_the_optimizer_sends_its_gradients_to_the_servers(everywhere):
    @everywhere
    def sent(rank):
        import torch

        import commlib.torch as bps

        with servers():
            sent = count_pieces()
            model, data = model_and_data(torch)
            alone = copy.deepcopy(model)
            plain, ours = (torch.optim.SGD(each.parameters(), 0.1) for each in (alone, model))
            ours = bps.DistributedOptimizer(ours, model.named_parameters())
            for batch in data:
                for net, optimizer, x in (alone, plain, batch), (model, ours, batch[rank]):
                    optimizer.zero_grad()
                    net(x).square().mean().backward()
                    optimizer.step()
            assert_close(torch, model, alone)
            return sum(sent)

    assert sent[0] / (4 * 4 * 20_201) == pytest.approx(1, abs=0.02)


def test_distributed_data_parallel_averages_within_backward(on_cpus):
    @on_cpus
    def _(rank):
        import torch

        from commlib.torch.parallel import DistributedDataParallel

        with servers():
            model, data = model_and_data(torch)
            model.unused = torch.nn.Parameter(torch.ones(3))
            model[0].register_buffer("seen", torch.tensor(0))
            alone = copy.deepcopy(model)
            model[0].bias.data += rank
            wrapped = DistributedDataParallel(model)
            optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (alone, wrapped)]
            for first, second in (data[:2], data[2:]):
                model[0].seen += rank + 1
                with wrapped.no_sync():
                    wrapped(first[rank]).square().mean().backward()
                wrapped(second[rank]).square().mean().backward()
                (alone(first).square().mean() + alone(second).square().mean()).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            assert_close(torch, model, alone)
            assert model[0].seen == 2


def test_distributed_data_parallel_follows_no_sync_in_either_mode(on_cpus):
    @on_cpus
    def _(rank):
        import torch

        from commlib.torch.parallel import DistributedDataParallel

        layer, x = torch.nn.Linear(1, 1, bias=False), torch.tensor([1.0 + rank])
        model = DistributedDataParallel(layer)
        for first, second in itertools.product((True, False), repeat=2):
            model.zero_grad()
            with model.train(first).no_sync():
                model(x).backward()
            assert layer.weight.grad == 1 + rank
            model.train(second)(x).backward()
            assert layer.weight.grad == 4

        # As in PyTorch's, a forward pass outside the block is enough.
        model.train().zero_grad()
        loss = model(x)
        with model.no_sync():
            loss = loss + model(x)
        loss.backward()
        assert layer.weight.grad == 4


def test_the_asynchronous_mode_applies_each_stale_step(on_cpus):
    @on_cpus
    def _(rank):
        import torch

        import commlib.torch as bps

        with servers(asynchronous=True):
            weight = torch.nn.Parameter(torch.full((30_000,), 64.0))
            with pytest.raises(ValueError, match="cannot be combined with compression"):
                bps.DistributedOptimizer(torch.optim.SGD([weight], 1), None, bps.Compression.fp16)
            optimizer = bps.DistributedOptimizer(torch.optim.SGD([weight], 1 / 8))

            def step():
                optimizer.zero_grad()
                (weight.square().sum() / 2).backward()
                optimizer.step()
                return weight.detach().unique().item()

            optimizer.step()  # the first step is collective
            bps.barrier()
            assert in_rank_order(rank, 3, step) == [56, 48, 40][rank]
            assert rank or step() == 40 - 56 / 8
            optimizer.finish()
            assert (weight == 33).all()
