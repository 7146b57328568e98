"""What the comparison between hosts found, and the figures that follow from it."""

import math
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from commlib.bench.train.goals import Goal
from commlib.bench.train.network.candidates import UNCOMPRESSED, Candidate
from commlib.bench.train.network.plan import Plan


class Round(NamedTuple):
    """The seconds of the encoder's step, and of one with no communication just before."""

    step: float
    alone: float


class Curve(NamedTuple):
    """One training on the digits. Its last point comes after the ranks have met."""

    seconds: list[float]
    accuracies: list[float]

    def seconds_to(self, accuracy: float) -> float:
        return next((at for at, got in zip(*self, strict=True) if got >= accuracy), math.inf)


@dataclass
class Series:
    """One candidate."""

    candidate: Candidate
    rounds: list[Round] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    #: The share of the digits' gradient bytes in tensors too small for its compressor.
    spared: float = 0.0
    #: Whether it ever left the ranks with different weights.
    wrong: bool = False

    @property
    def added(self) -> float:
        """The seconds that communication adds to a step."""
        return statistics.median(step - alone for step, alone in self.rounds)

    @property
    def accuracy(self) -> float:
        return statistics.fmean(curve.accuracies[-1] for curve in self.curves)


@dataclass
class Results:
    plan: Plan
    series: list[Series]
    gradient_bytes: int
    versions: str

    @property
    def passed(self) -> bool:
        return not any(each.wrong for each in self.series)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(each.candidate.name for each in self.series))

    def seconds_to_accuracy(self, series: Series) -> float:
        """Return the median over the seeds, which is infinite if half never got there."""
        return statistics.median(curve.seconds_to(self.plan.accuracy) for curve in series.curves)

    def lightest(self, name: str) -> Series | None:
        """Return the candidate's setting that adds least to the encoder's step."""
        return min((s for s in self._named(name) if s.rounds), key=lambda s: s.added, default=None)

    def quickest(self, name: str) -> Series | None:
        """Return the candidate's setting that learns the digits first."""
        raced = (each for each in self._named(name) if each.curves)
        return min(raced, key=lambda s: (self.seconds_to_accuracy(s), -s.accuracy), default=None)

    def share_of_uncompressed(self, name: str) -> float | None:
        own, plain = self.lightest(name), self.lightest(UNCOMPRESSED.name)
        return own.added / plain.added if own and plain and plain.added > 0 else None

    def goals(self) -> list[Goal]:
        best = [series for name in self.names if (series := self.quickest(name))]
        ours = [each for each in best if not each.candidate.is_peer]
        theirs = [each for each in best if each.candidate.is_peer]
        plain = {each.candidate.optimizer: each.accuracy for each in self._named(UNCOMPRESSED.name)}
        lost = (100 * (plain[each.candidate.optimizer] - each.accuracy) for each in ours if plain)
        spared = max((100 * each.spared for each in ours), default=None)
        race = self._race(ours, theirs)
        return [
            self._communication_goal("onebit()"),
            self._communication_goal("topk(0.01)"),
            Goal("the most points of accuracy that one of ours loses", max(lost, default=None), 2),
            Goal("digits' gradient bytes that compressors leave alone, %", spared, 5),
            Goal(f"time to {self.plan.accuracy:.0%}: our best over PyTorch's", race, 1),
        ]

    def _named(self, name: str) -> list[Series]:
        """Return a candidate's settings, or none if any of them went wrong."""
        settings = [each for each in self.series if each.candidate.name == name]
        return [] if any(each.wrong for each in settings) else settings

    def _communication_goal(self, name: str) -> Goal:
        share = self.share_of_uncompressed(name)
        return Goal(f"{name}: added time over uncompressed, %", share and 100 * share, 100 / 15)

    def _race(self, ours: list[Series], theirs: list[Series]) -> float | None:
        if not (ours and theirs):
            return None
        own, peer = (min(map(self.seconds_to_accuracy, side)) for side in (ours, theirs))
        return None if own == peer == math.inf else own / peer
