"""What a comparison of candidates has measured."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from commlib.bench.candidates import Candidate
from commlib.bench.plan import Plan


@dataclass(eq=False)
class Series:
    """One setting of one candidate, over the rounds. A workload adds what else it measures."""

    candidate: Candidate
    setting: str
    #: The bytes of a message, in a workload that has several sizes.
    size: int = 0
    #: The seconds of one call or one step, in each round.
    rounds: list[float] = field(default_factory=list)
    #: How many elements or checks were wrong.
    wrong: int = 0
    #: Whether its workers failed or timed out.
    failed: bool = False

    @property
    def label(self) -> str:
        return self.candidate.label(self.setting)

    @property
    def is_valid(self) -> bool:
        return bool(self.rounds) and not (self.wrong or self.failed)

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    @property
    def cost(self) -> float:
        """What the best setting has least of. Only a valid series has one."""
        return self.seconds


_S = TypeVar("_S", bound=Series)


@dataclass(kw_only=True)
class Results(Generic[_S]):
    plan: Plan
    candidates: Sequence[Candidate]
    sizes: Sequence[int] = (0,)
    series: list[_S] = field(default_factory=list)
    #: What is missing from the figures, and why.
    notes: list[str] = field(default_factory=list)

    def note(self, line: str) -> None:
        if line not in self.notes:
            self.notes.append(line)

    def of(self, name: str, size: int = 0) -> list[_S]:
        return [each for each in self.series if (each.candidate.name, each.size) == (name, size)]

    def wrong(self, name: str, size: int = 0) -> int:
        return sum(each.wrong for each in self.of(name, size))

    def best(self, name: str, size: int = 0) -> _S | None:
        """Return a candidate's best setting among those that were right, and finished."""
        valid = [each for each in self.of(name, size) if each.is_valid]
        return min(valid, key=lambda each: each.cost, default=None)

    @property
    def passed(self) -> bool:
        """Whether nothing was wrong, and commlib has all of its figures."""
        own = [candidate.name for candidate in self.candidates if not candidate.is_peer]
        is_complete = all(self.best(name, size) for name in own for size in self.sizes)
        return is_complete and not any(each.wrong for each in self.series)
