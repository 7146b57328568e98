"""Every optimizer that should keep the ranks' weights equal notices when they differ."""

import importlib
import os
import statistics
import time

import pytest

from commlib import DivergenceError

torch = pytest.importorskip("torch")
hvd = pytest.importorskip("commlib.torch")
nn = torch.nn


class Run:
    def __init__(self, seed=0, lr=0.01, dtype=torch.float32, **options):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(dtype)
        plain = torch.optim.Adam(self.model.parameters(), lr)
        self.optimizer = hvd.DistributedOptimizer(plain, self.model.named_parameters(), **options)
        self.steps = 0
        torch.manual_seed(100 + hvd.rank())

    def backward(self):
        self.optimizer.zero_grad()
        x = torch.randn(5, 4, dtype=self.model[0].weight.dtype)
        (self.model(x) - 1).square().mean().backward()

    def train(self, steps):
        for _ in range(steps):
            self.steps += 1
            self.backward()
            self.optimizer.step()


def test_weights_that_nobody_broadcast(everywhere):
    @everywhere
    def _(rank):
        for options in [
            {},
            {"dtype": torch.bfloat16},
            {"op": hvd.Adasum},
            {"compression": hvd.Compression.onebit(min_bytes=0)},
            *({"algorithm": name} for name in ("gradient_allreduce", "bytegrad", "qadam")),
        ]:
            run = Run(seed=int(rank == 1), **options)
            with pytest.raises(DivergenceError, match=r"'0\.weight' and .* on rank 1") as caught:
                run.train(20)
            assert (run.steps, caught.value.ranks) == (10, [1])
        hvd.broadcast_parameters(run.model.state_dict(), 0)
        run.train(1)


def test_different_learning_rates_and_a_corrupted_value(on_cpus):
    @on_cpus
    def _(rank):
        with pytest.raises(DivergenceError) as caught:
            Run(lr=0.011 if rank == 0 else 0.01).train(10)
        assert (caught.value.tensor, caught.value.ranks) == ("0.weight", [0])
        with pytest.raises(DivergenceError, match="lr of group 0"):
            Run(lr=1e-5 * (1 + rank), dtype=torch.bfloat16).train(10)

        run = Run()
        run.train(10)
        run.model[2].weight.data[0, 6] += 0.01 * (rank == 2)
        with pytest.raises(DivergenceError, match=r"'2\.weight': element \[0, 6\] .* on rank 2"):
            run.train(200)


def test_what_may_differ_is_not_compared(on_cpus):
    @on_cpus
    def _(rank):
        late = Run(seed=rank)
        late.train(1)
        hvd.broadcast_parameters(late.model.state_dict(), 0)

        frozen = Run()
        frozen.model[0].bias.requires_grad_(False).add_(rank)

        def round_up(*_):
            for parameter in rounding.model.parameters():
                parameter.data.copy_(torch.nextafter(parameter.data, parameter.data + rank))

        rounding = Run()
        rounding.optimizer.register_step_post_hook(round_up)

        pair = hvd.add_process_set([0, 2])
        apart = [Run(algorithm=name) for name in ("local_sgd", "decentralized")]
        for run in (late, frozen, rounding, Run(seed=rank % 2, process_set=pair), *apart):
            run.train(11)
            first = hvd.allgather(run.model[0].bias.detach()[None])
            assert torch.equal(first[0], first[1]) == (run is late)


def test_a_step_that_one_rank_skips_and_one_that_all_skip(on_cpus):
    @on_cpus
    def _(rank):
        run = Run()
        for _ in range(11):
            run.backward()
            run.train(1)
        run.backward()
        if rank:
            run.optimizer.step()
        with pytest.raises(DivergenceError) as caught:
            run.backward()
        assert caught.value.ranks == [0]


def test_the_module_wrapper(on_cpus):
    @on_cpus
    def _(rank):
        model = hvd.parallel.DistributedDataParallel(nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.2 if rank == 2 else 0.1)
        for _ in range(9):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        with pytest.raises(DivergenceError, match=r"'weight' and 1 other tensor: .* on rank 2"):
            model(torch.ones(2)).sum().backward()


@pytest.mark.thorough
def test_kernels_that_round_differently_raise_nothing(new_job):
    def gaps(rank):
        if rank:
            os.environ["ATEN_CPU_CAPABILITY"] = "default"  # no fused multiply-add
        torch, hvd = map(importlib.import_module, ("torch", "commlib.torch"))
        torch.set_num_threads(1)
        hvd.init()
        found = []
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            for kind, options in ("SGD", {"momentum": 0.9}), ("Adam", {"eps": 1e-3}):
                layers = torch.nn.Linear(20, 70), torch.nn.BatchNorm1d(70), torch.nn.ReLU()
                model = torch.nn.Sequential(*layers, torch.nn.Linear(70, 1)).to(dtype)
                hvd.broadcast_parameters(model.state_dict(), 0)
                make = getattr(torch.optim, kind)
                plain = make(model.parameters(), 0.003, weight_decay=0.01, **options)
                optimizer = hvd.DistributedOptimizer(plain)
                for _ in range(2010):
                    x = torch.randn(16, 20)
                    optimizer.zero_grad()
                    (model(x.to(dtype)) - x[:, :1].sin()).square().mean().backward()
                    optimizer.step()
                first, second = hvd.allgather(model[0].weight.detach()[None])
                found.append(not torch.equal(first, second))
        return found

    if not any(new_job(2).run(gaps, connect=False)[0]):
        pytest.skip("PyTorch has only one way to round on this processor")


@pytest.mark.thorough
def test_it_costs_under_a_hundredth_of_a_step(on_cpus):
    @on_cpus
    def times(rank):
        from commlib.bench.worker.training import models
        from commlib.torch.tensors import to_host
        from commlib.training.replicas import ReplicaCheck

        def seconds(call):
            start = time.process_time()
            call()
            return time.process_time() - start

        def median(call):
            return statistics.median(seconds(call) for _ in range(9))

        model, check = models.encoder(12), ReplicaCheck()
        data = models.batches([rank], (1, models.TOKENS, models.WIDTH), "cpu")
        trainer = models.Trainer(model, data, lambda x, y: (x, hvd.DistributedOptimizer(y)))
        found = [median(lambda: trainer.train(1))]
        for _ in range(2):
            found.append(median(lambda: check.compare(model.named_parameters(), to_host)))
            for parameter in model.parameters():
                parameter.data.copy_(torch.nextafter(parameter.data, parameter.data + rank))
        return found

    step, equal, unequal = (1000 * each for each in times[0])
    print(f"CPU ms: a step {step:.0f}, a comparison {equal:.0f}, or {unequal:.0f} if bits differ")
    assert max(equal, unequal) / 200 < step / 100
