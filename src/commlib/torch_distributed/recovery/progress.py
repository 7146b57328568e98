"""How far a rank has come. A call that fails on one survivor may have finished on another."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from commlib.communicator import Communicator
from commlib.status.record import CallRecord, CommRecord, flight_record
from commlib.torch_distributed.recovery import _compat

steps_of: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()
"""How often each optimizer has stepped while there was a default group."""

has_missed_steps = False
"""Whether an optimizer has stepped inside a compiled graph, where nothing can count."""


def count_optimizer_steps() -> None:
    # A step that calls `super().step()` may run the hooks twice, and must count once.
    before = weakref.WeakKeyDictionary[Optimizer, int]()

    def begin(optimizer: Optimizer) -> None:
        before[optimizer] = steps_of.get(optimizer, 0)

    def end(optimizer: Optimizer) -> None:
        steps_of[optimizer] = before.get(optimizer, 0) + 1

    register_optimizer_step_pre_hook(_as_hook(begin))
    register_optimizer_step_post_hook(_as_hook(end))


def _as_hook(action: Callable[[Optimizer], None]) -> Callable[..., None]:
    untraced = _compat.not_traced(action)

    def hook(optimizer: Optimizer, *_: Any) -> None:
        global has_missed_steps
        if not dist.is_initialized():
            return
        # Counting breaks the graph, which `fullgraph` forbids. PyTorch's optimizers do so anyway.
        if torch.compiler.is_compiling() and not type(optimizer).__module__.startswith("torch."):
            has_missed_steps = True
        else:
            untraced(optimizer)

    return hook


class Position(NamedTuple):
    step: int | None
    """The program's own count."""
    optimizer_steps: list[int]
    """Of the optimizers that have stepped, in ascending order."""
    size: int
    """Of the default group. A rank that has already left `shrink` once has a smaller one."""
    finished: dict[str, int]
    """By communicator of all ranks, the number of the last collective that has finished."""
    begun: int
    """How many collectives those have begun."""
    is_exact: bool
    """Whether no message and no call of a smaller group has failed. Those cannot be compared."""

    @classmethod
    def here(
        cls, comm: Communicator, step: int | None, is_relevant: Callable[[Optimizer], bool]
    ) -> Self:
        counts = sorted(count for each, count in steps_of.items() if is_relevant(each))
        finished, begun, is_exact = {}, 0, True
        for record in _records(comm):
            calls = record["calls"]
            unfinished = [call["number"] for call in calls if not _has_finished(call)]
            if record["size"] == comm.size:
                finished[record["id"]] = _last_number(filter(_has_finished, calls))
                begun += _last_number(calls)
            if None in unfinished or (unfinished and record["size"] < comm.size):
                is_exact = False
        # The record has room for only so many communicators.
        return cls(step, counts, comm.size, finished, begun, is_exact and any(finished.values()))

    def order(self) -> tuple[int, ...]:
        """Return a key that is larger for a rank that has come further."""
        steps = self.step or 0, sum(self.optimizer_steps)
        return *steps, -self.size, sum(self.finished.values()), self.begun

    def is_level_with(self, other: Self) -> bool:
        """Return whether neither rank has got past a call that failed on the other."""
        return self.is_exact and self._replace(begun=0) == other._replace(begun=0)


def _records(comm: Communicator) -> Iterator[CommRecord]:
    records = flight_record()["communicators"]
    return (record for record in records if record["job"] == comm.job and record["open"])


def _has_finished(call: CallRecord) -> bool:
    return call["state"] in ("done", "refused")


def _last_number(calls: Iterable[CallRecord]) -> int:
    return max((call["number"] or 0 for call in calls), default=0)
