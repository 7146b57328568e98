"""Ranks that train a small PyTorch model on either kind of device, and one process's weights."""

import os
import signal
import sys
import threading

import cloudpickle
import gpus
import pytest
import torch
from harness import DEADLINE, Job
from torch import nn

from commlib import PeerLostError

BATCH = 12
STEPS = 4
# On a new host, the compiler's caches are empty.
COMPILE_SECONDS = 2 * DEADLINE


class TorchRanks:
    """Keeps one job, since importing PyTorch takes its ranks seconds."""

    def __init__(self, kind, folders):
        self._kind, self._folders, self._job = kind, folders, None

    def start(self, size, join, fn):
        """Have `size` ranks call `join(rank, size, folder)`, and begin `fn(rank, device)`."""
        if self._job is None or self._job.stopped or self._job.size != size:
            self.stop()
            self._folder = self._folders.mktemp("ranks")
            self._job = Job(size, self._folder)
        kind, folder = self._kind, self._folder

        def on_rank(rank):
            torch.set_num_threads(1)
            # Or else each rank would start a compiling process for every core.
            os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
            device = gpus.take_torch_gpu(rank, size) if kind == "cuda" else torch.device(kind)
            join(rank, size, folder)
            return fn(rank, device)

        cloudpickle.register_pickle_by_value(sys.modules[fn.__module__])
        self._job.start(on_rank, connect=False)
        return self._job

    def decorator(self, join, size, seconds=DEADLINE):
        return lambda fn: self.start(size, join, fn).results(seconds=seconds)

    def stop(self):
        if self._job is not None:
            self._job.stop()


def network(device, seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    layers = [nn.Embedding(20, 8), nn.Linear(8, 18), nn.Tanh(), nn.Linear(18, 5)]
    return nn.Sequential(*layers).to(device, dtype)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)


def loss_of(model, device, step, rows=slice(None)):
    tokens = torch.randint(20, [BATCH], generator=torch.Generator().manual_seed(step))
    tokens = tokens[rows].to(device)
    return nn.functional.cross_entropy(model(tokens), tokens % 5)


def train(model, optimizer, device, rows=slice(None), steps=range(STEPS)):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, device, step, rows).backward()
        optimizer.step()
    return model


def weights_of(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([each.detach().cpu().double().ravel() for each in whole])


def one_process(steps=STEPS, seed=0):
    """Return the weights after training on whole batches, on the CPU."""
    model = network("cpu", seed)
    return weights_of(train(model, sgd(model), "cpu", steps=range(steps)))


def assert_like_one_process(model, steps=STEPS, seed=0, **tolerances):
    torch.testing.assert_close(weights_of(model), one_process(steps, seed), **tolerances)


def synchronize(device):
    if device.type == "cuda":
        torch.cuda.synchronize()


MOMENTS = ["before its backward pass", "with its backward pass queued"]


def train_until_a_rank_dies(model, optimizer, device, rank, barrier, moment):
    """The last of three ranks is killed. The others must raise, and hold no wrong weight."""
    rows = slice(rank, None, 3)
    train(model, optimizer, device, rows)
    synchronize(device)
    barrier()
    if rank == 2:
        optimizer.zero_grad()
        loss = loss_of(model, device, STEPS, rows)
        if moment == MOMENTS[1]:
            if device.type == "cuda":
                # The others' calls then return, and their kernels wait for this rank's.
                torch.cuda._sleep(20_000_000_000)
                # DDP's backward pass waits for the GPU, which sleeps for about ten seconds.
                threading.Timer(3, os.kill, (os.getpid(), signal.SIGKILL)).start()
            loss.backward()
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(PeerLostError) as caught:
        train(model, optimizer, device, rows, range(STEPS, STEPS + 2))
    assert list(caught.value.ranks) == [2]
    synchronize(device)
    weights = weights_of(model)
    is_sound = weights.isclose(one_process(STEPS))
    if moment == MOMENTS[1]:
        is_sound |= weights.isclose(one_process(STEPS + 1))
    assert is_sound.all(), weights[~is_sound]
