"""One rank's training, under either launcher: `rank.py METHOD FOLDER WIDTH`.

It is a script and not a module, since torchrun's quickest way to start one takes a path.
"""

import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch

_KILL_STEP, _STEPS = 5, 7


class Training:
    def __init__(self, folder: Path, width: int) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        layers = [torch.nn.Linear(width, width) for _ in range(4)]
        self.model = torch.nn.Sequential(*layers)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        self._folder, self._batch = folder, torch.randn(16, width)

    def step(self, number: int, rank: int, model: Any, optimizer: Any) -> None:
        killed = self._folder / "killed"
        optimizer.zero_grad()
        loss = model(self._batch).square().mean()
        # Not rank 0, so that torchrun's checkpoint of the last step is whole.
        if number == _KILL_STEP and rank == 1 and not killed.exists():
            time.sleep(0.2)
            killed.write_text(repr(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        optimizer.step()
        if number == _KILL_STEP:
            (self._folder / f"stepped{rank}").write_text(repr(time.monotonic()))


def with_shrink(training: Training) -> None:
    import torch.distributed as dist

    from commlib import PeerLostError
    from commlib.torch_distributed import shrink

    dist.init_process_group("commlib")
    model = torch.nn.parallel.DistributedDataParallel(training.model)
    number = 0
    while number < _STEPS:
        try:
            training.step(number, dist.get_rank(), model, training.optimizer)
            number += 1
        except PeerLostError:
            number = shrink(model) or 0
    dist.destroy_process_group()


def with_elastic(training: Training, is_ddp: bool) -> None:
    import commlib.torch as hvd

    hvd.init()
    model, optimizer = training.model, training.optimizer
    if is_ddp:
        import commlib.torch_distributed  # noqa: F401

        torch.distributed.init_process_group("commlib")
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    @hvd.elastic.run
    def train(state: Any) -> None:
        while state.step < _STEPS:
            training.step(state.step, hvd.rank(), model, optimizer)
            state.step += 1
            state.commit()

    train(hvd.elastic.TorchState(model, optimizer, step=0))


def with_gloo(training: Training, checkpoint: Path) -> None:
    import torch.distributed as dist

    # The agent's store outlives a restart, and holds the addresses of the ranks before it.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    first = 0
    if checkpoint.exists():
        first, weights, momentum = torch.load(checkpoint, mmap=True)
        training.model.load_state_dict(weights)
        training.optimizer.load_state_dict(momentum)
    model = torch.nn.parallel.DistributedDataParallel(training.model, init_sync=False)
    for number in range(first, _STEPS):
        training.step(number, rank, model, training.optimizer)
        if rank == 0 and number + 1 == _KILL_STEP:
            saved = number + 1, training.model.state_dict(), training.optimizer.state_dict()
            torch.save(saved, checkpoint)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    method, folder, width = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    if method == "shrink":
        with_shrink(Training(folder, width))
    elif method == "gloo":
        with_gloo(Training(folder, width), folder / "checkpoint.pt")
    else:
        with_elastic(Training(folder, width), is_ddp=method == "elastic-ddp")
