"""What the training benchmark found, and the figures that follow from it."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from commlib.bench.train.candidates import Candidate, Setting
from commlib.bench.train.plan import Plan

#: The largest error of a weight, as a share of how far its tensor moved. Rounding gives less than
#: a tenth of this, and a gradient that was left out, or summed in place of averaged, over 0.1.
TOLERANCE = 0.01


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
class Series:
    """One candidate with one setting."""

    candidate: Candidate
    setting: Setting
    version: str = ""
    #: In each round, the seconds of a step and of a small allreduce.
    steps: list[float] = field(default_factory=list)
    small: list[float] = field(default_factory=list)
    #: The bytes that a rank holds with the encoder.
    memory: float | None = None
    #: The bytes that a rank holds before the long run of a tiny model, and after each tenth of it.
    soak: list[float] = field(default_factory=list)
    weight_error: float | None = None
    wrong: bool = False
    failed: bool = False

    @property
    def label(self) -> str:
        name = self.candidate.name
        return f"{name} ({self.setting.name})" if self.candidate.is_peer else name

    @property
    def valid(self) -> bool:
        return not (self.wrong or self.failed)

    @property
    def growth(self) -> float | None:
        return self.soak[-1] - self.soak[0] if self.soak and self.valid else None


@dataclass
class Results:
    plan: Plan
    series: list[Series] = field(default_factory=list)
    #: What is missing from the figures, and why.
    notes: list[str] = field(default_factory=list)
    tensors: int = 0
    gradient_bytes: int = 0

    def of(self, library: str) -> list[Series]:
        return [series for series in self.series if series.candidate.library == library]

    def baseline(self, series: Series) -> Series | None:
        python = series.candidate.python
        return next((s for s in self.of("none") if s.candidate.python == python and s.valid), None)

    def added(self, series: Series) -> Spread | None:
        """Return the seconds added to a step, each round against the baseline of that round."""
        baseline = self.baseline(series)
        if not (baseline and series.valid):
            return None
        return Spread.of([a - b for a, b in zip(series.steps, baseline.steps, strict=True)])

    def extra_memory(self, series: Series) -> float | None:
        baseline = self.baseline(series)
        if baseline is None or baseline.memory is None or series.memory is None:
            return None
        return series.memory - baseline.memory

    def best(self, library: str) -> Series | None:
        """Return the setting that adds least, among those that were right and finished."""
        medians = {s: added.median for s in self.of(library) if (added := self.added(s))}
        return min(medians, key=medians.__getitem__, default=None)

    def small(self, library: str) -> Spread | None:
        spreads = [Spread.of(s.small) for s in self.of(library) if s.valid and s.small]
        return min(spreads, key=lambda spread: spread.median, default=None)

    @property
    def passed(self) -> bool:
        """Whether no weights were wrong, and commlib has all of its figures."""
        return not any(series.wrong for series in self.series) and all(
            self.best(library) for library in ("ddp-commlib", "optimizer")
        )
