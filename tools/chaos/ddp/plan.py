"""What one seed stands for."""

import random
from dataclasses import dataclass
from typing import NamedTuple

from tools.chaos.plan import variables_on_one_host

_AFTER_BACKWARD = 10**6
_OPTIONS = ("gradient_as_bucket_view", "find_unused_parameters", "hook")


class Model(NamedTuple):
    width: int
    options: tuple[str, ...]

    @classmethod
    def of(cls, rng: random.Random) -> "Model":
        options = tuple(each for each in _OPTIONS if rng.random() < 0.3)
        return cls(rng.choice([4, 300, 5_000]), options)

    def __str__(self) -> str:
        return ", ".join([f"width {self.width}", *self.options])


class Fault(NamedTuple):
    rank: int
    freezes: bool
    step: int | None
    """None if it comes in the first `shrink`."""
    calls: int
    """How many of the library's functions the rank enters first, in that step or `shrink`.

    If the step has fewer, the fault comes after its backward pass.
    """


@dataclass(frozen=True)
class Plan:
    """Of a job that goes on with `shrink`."""

    seed: int
    size: int
    transport: str
    model: Model
    faults: tuple[Fault, ...]
    has_messages: bool
    """Before the optimizer steps. They fail on only some ranks, which then fall a step behind."""

    @classmethod
    def of(cls, seed: int) -> "Plan":
        rng = random.Random(f"shrink {seed}")
        size = rng.randint(3, 5)
        # Two ranks are left, so that they outnumber a frozen one. Rank 0 has the store.
        victims = rng.sample(range(size), rng.randint(1, min(2, size - 2)))
        if 0 not in victims and rng.random() < 0.4:
            victims[0] = 0
        step = rng.randrange(5)
        calls = rng.choice([rng.randrange(200), _AFTER_BACKWARD])
        faults = [Fault(victims[0], rng.random() < 0.2, step, calls)]
        for rank in victims[1:]:
            later = rng.choice([None, None, step, step + 1, step + 2])
            faults.append(Fault(rank, False, later, rng.randrange(200)))
        transport, model = rng.choice(["auto", "tcp"]), Model.of(rng)
        return cls(seed, size, transport, model, tuple(faults), rng.random() < 0.5)

    @property
    def variables(self) -> dict[str, str]:
        return variables_on_one_host(self.transport)

    @property
    def survivors(self) -> list[int]:
        return sorted(set(range(self.size)) - {fault.rank for fault in self.faults})

    def __str__(self) -> str:
        faults = ", ".join(
            f"{'freeze' if each.freezes else 'kill'} rank {each.rank} in "
            + ("shrink" if each.step is None else f"step {each.step}")
            for each in self.faults
        )
        ranks = f"{self.size} ranks, {self.transport}" + ", messages" * self.has_messages
        return f"shrink seed {self.seed}: {faults}; {ranks}, {self.model}"
