"""One rank of a job that goes on with `shrink`. It trains, and injects its own fault."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from commlib import PeerLostError
from commlib.torch_distributed import shrink
from tools.chaos.ddp.plan import Fault, Plan
from tools.chaos.ddp.training import Training

_STEPS_AFTERWARDS = 4


class Result(NamedTuple):
    sizes: list[int]
    """How many ranks took each step."""
    weights: Any
    resumptions: list[tuple[int, int | None, int]]
    """For each `shrink`: this rank's steps before it, its result, and the steps after it."""


class _History:
    def __init__(self) -> None:
        self.sizes: list[int] = []

    def state_dict(self) -> list[int]:
        return self.sizes

    def load_state_dict(self, sizes: list[int]) -> None:
        self.sizes = sizes


def share_of(step: int, rank: int) -> list[int]:
    return [100 * step + 10 * rank + sample for sample in range(3)]


def work(plan: Plan, rank: int) -> Result:
    training, history, resumptions = Training(plan.model), _History(), []
    training.distribute()
    fault = next((each for each in plan.faults if each.rank == rank), None)
    while True:
        step = len(history.sizes)
        try:
            if history.sizes.count(len(plan.survivors)) >= _STEPS_AFTERWARDS:
                dist.barrier()
                break
            if not step:  # No fault may come while a rank is still making its model.
                dist.barrier()
            is_due = fault is not None and fault.step is not None and step >= fault.step
            with _failing(fault if is_due else None):
                training.backward(share_of(step, dist.get_rank()))
            if plan.has_messages:
                _pass_to_neighbour()
            training.update()
            history.sizes.append(dist.get_world_size())
        except PeerLostError:
            with _failing(fault if fault and fault.step is None else None):
                resumptions.append((step, shrink(training.model, history), len(history.sizes)))
    dist.destroy_process_group()
    return Result(history.sizes, training.weights(), resumptions)


def _pass_to_neighbour() -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    sending = dist.isend(torch.zeros(1), (rank + 1) % size)
    dist.recv(torch.zeros(1), (rank - 1) % size)
    sending.wait()


@contextmanager
def _failing(fault: Fault | None) -> Iterator[None]:
    """Inject the fault inside the block, or at its end if that has too few calls."""
    if fault is None:
        yield
        return
    calls = 0

    def inject() -> None:
        os.kill(os.getpid(), signal.SIGSTOP if fault.freezes else signal.SIGKILL)

    def count(frame: FrameType, event: str, _: object) -> None:
        nonlocal calls
        calls += event == "call" and frame.f_globals.get("__name__", "").startswith("commlib.")
        if calls > fault.calls:
            inject()

    sys.setprofile(count)
    try:
        yield
    finally:
        inject()
