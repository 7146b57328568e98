"""What one seed stands for."""

import random
from dataclasses import dataclass, replace
from typing import NamedTuple

from tools.chaos.ddp.plan import Model
from tools.chaos.plan import variables_on_one_host

FEWEST = 3
"""An incident waits for this many ranks, so that it cannot hit all that have the state."""


class Fault(NamedTuple):
    rank: int
    """Modulo the size."""
    freezes: bool
    point: int
    """How many of the functions of a commit or a recovery it enters first."""
    delay: float


class Incident(NamedTuple):
    kind: str
    faults: tuple[Fault, ...]


@dataclass(frozen=True)
class Plan:
    seed: int
    slots: tuple[int, ...]
    """Of each host at the start."""
    min_np: int
    transport: str
    weights: int
    samples: int
    steps_per_commit: int
    wakes: bool
    """Whether a frozen rank runs again, soon after the others have given it up."""
    incidents: tuple[Incident, ...]
    model: Model | None = None
    """What DDP trains, in a job that uses PyTorch."""

    @classmethod
    def with_ddp(cls, seed: int) -> "Plan":
        return replace(cls.of(seed), model=Model.of(random.Random(f"elastic DDP {seed}")))

    @classmethod
    def of(cls, seed: int) -> "Plan":
        rng = random.Random(f"elastic {seed}")
        slots = [rng.randint(1, 2) for _ in range(rng.randint(2, 3))]
        slots[0] += max(FEWEST - sum(slots), 0)
        return cls(
            seed=seed,
            slots=tuple(slots),
            min_np=rng.choice([1, 2, 2, 3]),
            transport=rng.choice(["auto", "auto", "tcp"]),
            weights=rng.choice([3, 1_000, 100_000]),
            samples=rng.randint(20, 200),
            steps_per_commit=rng.choice([1, 1, 2, 4]),
            wakes=rng.random() < 0.5,
            incidents=tuple(_incident(rng) for _ in range(rng.randint(1, 3))),
        )

    @property
    def variables(self) -> dict[str, str]:
        return variables_on_one_host(self.transport)

    def __str__(self) -> str:
        return (
            f"elastic seed {self.seed}: {', '.join(each.kind for each in self.incidents)}; "
            f"slots {'+'.join(map(str, self.slots))}, at least {self.min_np}, {self.transport}"
        ) + (f"; DDP, {self.model}" if self.model else "")


def _incident(rng: random.Random) -> Incident:
    first = rng.choice([0, rng.randrange(12)])

    def fault(rank: int, points: range, freezes: bool = False) -> Fault:
        return Fault(rank, freezes, rng.choice(points), rng.choice([0, 10 ** rng.uniform(-4, -2)]))

    soon, later = range(5), range(3, 16)
    faults = {
        "kill": (fault(first, soon),),
        "two kills": (fault(first, soon), fault(first + 1, later)),
        "freeze": (fault(first, soon, True),),
        "kill and freeze": (fault(first, soon), fault(first + 1, later, True)),
        "join": (),
        "join and kill": (fault(first, range(10)),),
        "leave": (),
    }
    (kind,) = rng.choices(list(faults), [3, 4, 2, 1, 2, 3, 1])
    return Incident(kind, faults[kind])
