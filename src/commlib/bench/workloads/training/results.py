"""What the training benchmark has measured, and the figures that follow from it."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from commlib.bench.results import Results, Series
from commlib.bench.workloads.training.candidates import PEERS


class Spread(NamedTuple):
    """The quartiles of a figure over the rounds."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        if len(values) == 1:
            return cls(values[0], values[0], values[0])
        return cls(*statistics.quantiles(values, method="inclusive"))


@dataclass(eq=False)
class StepSeries(Series):
    #: The ranks that only compute, in the same environment. They have None here.
    baseline: "StepSeries | None" = None
    version: str = ""
    #: The seconds of a small allreduce, in each round.
    small: list[float] = field(default_factory=list)
    #: The bytes that a rank holds with the encoder.
    memory: float | None = None
    #: The bytes that a rank holds before the long run of a tiny model, and after each tenth of it.
    soak: list[float] = field(default_factory=list)
    weight_error: float | None = None

    @property
    def is_valid(self) -> bool:
        return super().is_valid and (self.baseline is None or self.baseline.is_valid)

    @property
    def cost(self) -> float:
        return self.added.median if self.added else self.seconds

    @property
    def added(self) -> Spread | None:
        """The seconds added to a step, each round against the baseline of that round."""
        if not (self.baseline and self.is_valid):
            return None
        return Spread.of([a - b for a, b in zip(self.rounds, self.baseline.rounds, strict=True)])

    @property
    def extra_memory(self) -> float | None:
        if self.baseline is None or self.baseline.memory is None or self.memory is None:
            return None
        return self.memory - self.baseline.memory

    @property
    def growth(self) -> float | None:
        return self.soak[-1] - self.soak[0] if self.soak and self.is_valid else None


@dataclass(kw_only=True)
class TrainingResults(Results[StepSeries]):
    #: The bytes of each of the encoder's tensors.
    tensors: Sequence[int] = ()

    @property
    def first_peer(self) -> str:
        return next(iter(PEERS[self.plan.device].values()))

    def small(self, name: str) -> Spread | None:
        spreads = [Spread.of(each.small) for each in self.of(name) if each.is_valid and each.small]
        return min(spreads, key=lambda spread: spread.median, default=None)

    def ratio(self, series: StepSeries) -> float | None:
        """Return the added time over that of the first peer's best. On a GPU, the whole step."""
        if not ((peer := self.best(self.first_peer)) and series.added):
            return None
        if self.plan.device == "cuda":
            return series.seconds / peer.seconds
        # Noise can make a peer seem to add nothing, and a ratio to that has no meaning.
        return series.cost / peer.cost if peer.cost > 0 else None
