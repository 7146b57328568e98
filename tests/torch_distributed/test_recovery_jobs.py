"""DDP jobs that lose and gain ranks: under the launcher, and inside the elastic API."""

import functools
import os
import sys
from datetime import timedelta

import cloudpickle
import pytest
from harness import DEADLINE, wait_until
from pages import blocks

torch = pytest.importorskip("torch")

import recovering  # noqa: E402
import torch.distributed as dist  # noqa: E402
from recovering import (  # noqa: E402
    Net,
    adam_and_schedule,
    assert_trained,
    die_if,
    loss_of,
    weights_of,
)
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

import commlib  # noqa: E402

TIMEOUT = timedelta(seconds=3 * DEADLINE)


@pytest.fixture(autouse=True)
def _ranks_get_these_modules():
    cloudpickle.register_pickle_by_value(recovering)
    cloudpickle.register_pickle_by_value(sys.modules[__name__])


def train_elastically(is_over, at, backend="commlib", **options):
    """Return the weights, and how many ranks took each step."""
    import commlib.torch as hvd

    torch.set_num_threads(1)
    hvd.init()
    dist.init_process_group(backend, timeout=TIMEOUT)
    net = Net()
    model = DistributedDataParallel(net, bucket_cap_mb=1e-5, **options)
    optimizer, scheduler = adam_and_schedule(model)

    @hvd.elastic.run
    def train(state):
        assert (dist.get_rank(), dist.get_world_size()) == (hvd.rank(), hvd.size())
        assert dist.group.WORLD.options._timeout == TIMEOUT
        at("start", state.sizes)
        everyone = dist.new_group()
        net.on_backward = lambda: at("backward", state.sizes)
        while not is_over(state.sizes):
            loss_of(model, len(state.sizes), dist.get_rank()).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            at("stepped", state.sizes)
            count = torch.tensor(1)
            dist.all_reduce(count, group=everyone)
            state.sizes.append(count.item())
            at("commit", state.sizes)
            state.commit()
        return weights_of(model), state.sizes

    result = train(hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, sizes=[]))
    dist.barrier()
    dist.destroy_process_group()
    return result


@pytest.mark.parametrize(
    ("point", "step", "options", "finished"),
    [
        ("start", 0, {}, 0),
        ("backward", 0, {}, 0),
        ("backward", 2, {"gradient_as_bucket_view": True}, 2),
        ("stepped", 2, {"find_unused_parameters": True}, 2),
        ("commit", 3, {"static_graph": True}, 2),
    ],
)
def test_the_elastic_api_without_a_launcher(new_job, point, step, options, finished):
    @functools.partial(recovering.survivors_of, new_job, 3, [0], starts_group=False)
    def results(rank):
        def at(here, sizes):
            die_if(rank == 0 and (here, len(sizes)) == (point, step))

        return train_elastically(lambda sizes: len(sizes) == 5, at, **options)

    weights, sizes = zip(*results, strict=True)
    # The survivors of a commit may all have saved it.
    assert sizes[0] in [[3] * n + [2] * (5 - n) for n in (finished, step)]
    assert_trained(weights, sizes[0])


def test_a_group_that_a_living_rank_has_left_is_not_tried_for_ever(new_job):
    @functools.partial(recovering.survivors_of, new_job, 2, [], starts_group=False)
    def results(rank):
        def at(*_):
            group = dist.new_group()
            (dist.destroy_process_group if rank else dist.barrier)(group)

        try:
            return train_elastically(lambda sizes: len(sizes) == 1, at)[1]
        except commlib.PeerLostError as error:
            sys.modules["commlib.torch"].shutdown()
            dist.destroy_process_group()
            return error.exited

    assert results[0] is True


@pytest.mark.parametrize("backend", ["gloo", pytest.param("commlib", marks=pytest.mark.thorough)])
def test_a_newcomer_replaces_rank_0(backend):
    def work():
        def at(point, sizes):
            die_if(os.environ["COMMLIB_WORKER"] == "0" and (point, len(sizes)) == ("backward", 2))
            if point == "commit" and sizes[-1] == 1:
                from commlib.rendezvous import elastic

                wait_until(lambda: elastic.connection().changed)

        return train_elastically(lambda sizes: len(sizes) == 6, at, backend)

    env = {"COMMLIB_TIMEOUT": str(DEADLINE), "CUDA_VISIBLE_DEVICES": ""}
    if backend == "gloo":
        env["COMMLIB_TORCH_REPLACE"] = "gloo"  # as `python -m commlib.torch_distributed` sets it
    results = commlib.run(work, 2, min_np=1, env=env, cooldown_range=(0.1, 0.5))
    weights, sizes = zip(*results, strict=True)
    assert sizes == ([2, 2, 1, 2, 2, 2],) * 2
    assert_trained(weights, sizes[0])


BEFORE = """
import os, signal, torch
torch.set_num_threads(1)
torch.manual_seed(0)
net, steps = torch.nn.Linear(2, 1, bias=False).double(), 5
def batch_for(step, rank, size):
    if (step, os.environ["RANK"]) == (2, "0"):
        FAULT
    return torch.full([1, 2], 1.0 + step + rank).double(), torch.ones(1, 1).double()
loss = torch.nn.functional.mse_loss
"""


@pytest.mark.parametrize(
    "fault",
    [
        "os.kill(os.getpid(), signal.SIGKILL)",
        pytest.param("raise KeyError", marks=pytest.mark.thorough),
        pytest.param("os.kill(os.getpid(), signal.SIGSTOP)", marks=pytest.mark.thorough),
    ],
)
def test_the_manuals_program_under_the_launcher(spawn, fault):
    code = BEFORE.replace("FAULT", fault) + blocks("elastic", "py")[0]
    (spawn.folder / "train.py").write_text(code + "print(*net.weight.flatten().tolist())")
    command = [sys.executable, "-m", "commlib", "run", "-n", "3", "--min-np", "1"]
    job = spawn.start(
        [*command, sys.executable, "train.py"], {"COMMLIB_HEARTBEAT_TIMEOUT": 10}
    ).finish()

    torch.manual_seed(0)
    net = torch.nn.Linear(2, 1, bias=False).double()
    optimizer = torch.optim.Adam(net.parameters())
    for step, size in enumerate([3, 3, 2, 2, 2]):
        optimizer.zero_grad()
        inputs = (1.0 + step + torch.arange(size).double())[:, None].expand(size, 2)
        (net(inputs) - 1).square().mean().backward()
        optimizer.step()
    expected = pytest.approx(net.weight[0].tolist(), abs=1e-12)
    assert [list(map(float, line.split()[1:])) for line in job.lines] == [expected] * 2
    assert job.last_error_line == "commlib: finished with 2 ranks after 1 reset"
