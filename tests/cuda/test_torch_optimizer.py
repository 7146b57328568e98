"""`DistributedOptimizer` reaches the weights of one process."""

import functools
import importlib

import pytest

torch = pytest.importorskip("torch")
jobs = importlib.import_module("torch_jobs")
hvd = importlib.import_module("commlib.torch")

on_four = pytest.mark.xdist_group("DistributedOptimizer-4")


def join(*_):
    hvd.init()


@pytest.fixture
def on(torch_ranks):
    """`@on(2)` runs a function of the rank and its device, after `init`."""
    return functools.partial(torch_ranks.decorator, join)


def distributed(model, process_set=None):
    process_set = process_set or hvd.global_process_set
    # Several buckets, so that several reductions are under way at once.
    return hvd.DistributedOptimizer(
        jobs.sgd(model), model.named_parameters(), groups=3, process_set=process_set
    )


@on_four
def test_four_ranks(on):
    @on(4)
    def _(rank, device):
        model = jobs.network(device, seed=rank)
        hvd.broadcast_parameters(model.state_dict(), 0)
        jobs.train(model, distributed(model), device, slice(rank, None, 4))
        jobs.assert_like_one_process(model)


@on_four
def test_two_process_sets_in_one_backward_pass(on):
    @on(4)
    def _(rank, device):
        # The ranks form a square. Each trains one model with its row, and one with its column.
        sets = [hvd.add_process_set(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]
        mine = {seed: each for seed, each in enumerate(sets) if each.included()}
        models = {seed: jobs.network(device, seed) for seed in mine}
        optimizers = [distributed(models[seed], mine[seed]) for seed in mine]
        for step in range(jobs.STEPS):
            for optimizer in optimizers:
                optimizer.zero_grad()
            rows = {seed: slice(mine[seed].rank(), None, 2) for seed in mine}
            sum(jobs.loss_of(models[seed], device, step, rows[seed]) for seed in mine).backward()
            for optimizer in optimizers:
                optimizer.step()
        for seed, model in models.items():
            jobs.assert_like_one_process(model, seed=seed)


@pytest.mark.timeout(jobs.COMPILE_SECONDS + 30)
def test_a_compiled_model(on):
    @on(2, jobs.COMPILE_SECONDS)
    def _(rank, device):
        model = jobs.network(device)
        jobs.train(torch.compile(model), distributed(model), device, slice(rank, None, 2))
        jobs.assert_like_one_process(model)


@pytest.mark.parametrize("moment", jobs.MOMENTS)
def test_a_rank_is_killed(torch_ranks, moment):
    def run(rank, device):
        model = jobs.network(device)
        jobs.train_until_a_rank_dies(model, distributed(model), device, rank, hvd.barrier, moment)

    torch_ranks.start(3, join, run).results([0, 1])
    torch_ranks.stop()
