"""Training whose ranks may be killed, and the same training in one process."""

import functools
import os
import signal
from multiprocessing import forkserver
from unittest import mock

import harness
import torch
import torch.distributed as dist


@functools.cache
def _fork_server():
    """Its forks have imported PyTorch, so a test can afford to kill them."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload([*harness.PRELOADED, "torch._dynamo", "commlib.torch"])
    server.ensure_running()
    return server


def survivors_of(new_job, size, lost, fn, transport="shm", starts_group=True):
    """Call `fn(rank)` in a default group whose store is rank 0's. Return the survivors' results."""
    with mock.patch.object(
        forkserver, "connect_to_new_process", _fork_server().connect_to_new_process
    ):
        job = new_job(size, transport)
    if starts_group:
        job.run(_start, connect=False)
    job.start(fn, connect=False)
    return job.results(rank for rank in range(size) if rank not in lost)


def _start(rank):
    import commlib.torch_distributed  # noqa: F401

    torch.set_num_threads(1)
    dist.init_process_group("commlib")


def die_if(condition):
    if condition:
        os.kill(os.getpid(), signal.SIGKILL)


class Net(torch.nn.Module):
    """`on_backward` is called between the gradients of its two layers."""

    def __init__(self, unused=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = torch.nn.Linear(4, 6), torch.nn.Linear(6, 2)
        self.unused = torch.nn.Linear(2, 2) if unused else None
        self.register_buffer("seen", torch.zeros(()))
        self.on_backward = None
        self.double()

    def forward(self, x):
        self.seen += x.sum()
        hidden = self.first(x).tanh()
        if self.on_backward:
            hidden.register_hook(lambda _: self.on_backward())
        return self.last(hidden)


def loss_of(model, step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return model(torch.randn(3, 4, generator=generator, dtype=torch.float64)).square().mean()


def adam_and_schedule(model):
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def weights_of(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()]).tolist()


def in_one_process(sizes, make=adam_and_schedule, unused=False):
    """Return the weights after a step with each of these numbers of ranks."""
    model = Net(unused)
    optimizer, scheduler = make(model)
    for step, size in enumerate(sizes):
        optimizer.zero_grad()
        (sum(loss_of(model, step, rank) for rank in range(size)) / size).backward()
        optimizer.step()
        scheduler.step()
    return weights_of(model)


def assert_trained(results, sizes, tolerance=1e-9, **how):
    assert all(each == results[0] for each in results)
    torch.testing.assert_close(results[0], in_one_process(sizes, **how), rtol=0, atol=tolerance)
