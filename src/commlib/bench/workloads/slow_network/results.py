"""What the comparison between hosts has measured, and the figures that follow from it."""

import math
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from commlib.bench.results import Results, Series
from commlib.bench.worker.slow_network.methods import UNCOMPRESSED, TrainingMethod


class Curve(NamedTuple):
    """One training on the digits. Its last point comes after the ranks have synchronized."""

    seconds: list[float]
    accuracies: list[float]

    def seconds_to(self, accuracy: float) -> float:
        return next((at for at, got in zip(*self, strict=True) if got >= accuracy), math.inf)


@dataclass(eq=False, kw_only=True)
class MethodSeries(Series):
    """Its rounds are of the encoder's step."""

    method: TrainingMethod
    #: In each round, the seconds of a step with no communication just before.
    baseline: list[float] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)

    @property
    def cost(self) -> float:
        """The seconds that communication adds to a step."""
        return statistics.median(a - b for a, b in zip(self.rounds, self.baseline, strict=True))

    @property
    def accuracy(self) -> float:
        return statistics.fmean(curve.accuracies[-1] for curve in self.curves)


@dataclass(kw_only=True)
class SlowNetworkResults(Results[MethodSeries]):
    #: As in `SlowNetwork`.
    accuracy: float
    seeds: int
    gradient_bytes: int = 0
    versions: str = ""

    def seconds_to_accuracy(self, series: MethodSeries) -> float:
        """Return the median over the seeds, which is infinite if half never got there."""
        return statistics.median(curve.seconds_to(self.accuracy) for curve in series.curves)

    def fastest_to_learn(self, name: str) -> MethodSeries | None:
        """Return a candidate's best setting on the digits, unless one of them was wrong."""
        trained = [each for each in self.of(name) if each.curves and not self.wrong(name)]
        return min(trained, key=lambda s: (self.seconds_to_accuracy(s), -s.accuracy), default=None)

    def gain(self, series: MethodSeries) -> float | None:
        """Return the time that uncompressed training adds to a step, over the series's."""
        plain = self.best(UNCOMPRESSED.name)
        return plain.cost / series.cost if plain and plain.cost > 0 and series.cost > 0 else None
