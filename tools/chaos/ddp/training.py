"""What the jobs train, and the same training in one process."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from tools.chaos.ddp.plan import Model

_INPUTS = 8


class Training:
    """Adam, with a schedule. `seen` is a buffer, so that each forward pass has a broadcast."""

    def __init__(self, plan: Model) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        layers = [torch.nn.Linear(_INPUTS, plan.width), torch.nn.Tanh()]
        self.model = torch.nn.Sequential(*layers, torch.nn.Linear(plan.width, 1)).double()
        self.model.register_buffer("seen", torch.zeros(1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01 / plan.width**0.5, eps=1e-3)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self._plan = plan

    def distribute(self) -> None:
        import commlib.torch_distributed  # noqa: F401

        dist.init_process_group("commlib")
        options = dict.fromkeys(set(self._plan.options) - {"hook"}, True)
        self.model = DistributedDataParallel(self.model, bucket_cap_mb=0.001, **options)
        if "hook" in self._plan.options:
            self.model.register_comm_hook(dist.group.WORLD, allreduce_hook)

    def step(self, *shares: Sequence[int]) -> None:
        self.backward(*shares)
        self.update()

    def backward(self, *shares: Sequence[int]) -> None:
        """Each share has the samples of one rank."""
        self.optimizer.zero_grad()
        (sum(map(self._loss, shares)) / len(shares)).backward()

    def update(self) -> None:
        self.optimizer.step()
        self.scheduler.step()

    def weights(self) -> NDArray[np.float64]:
        return np.concatenate([p.detach().numpy().ravel() for p in self.model.parameters()])

    def _loss(self, samples: Sequence[int]) -> Any:
        numbers = torch.tensor(samples, dtype=torch.float64)[:, None]
        outputs = self.model(torch.sin(numbers * torch.arange(1, _INPUTS + 1)))
        return (outputs - torch.cos(numbers)).square().mean()


def is_result_of(plan: Model, steps: Sequence[Sequence[Sequence[int]]], weights: Any) -> bool:
    """Return whether one process gets these weights. Only the order of its sums differs."""
    training = Training(plan)
    for shares in steps:
        training.step(*shares)
    return bool(np.allclose(weights, training.weights(), rtol=0, atol=1e-9))
