"""What a benchmark found, and the figures that follow from it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from commlib.bench.candidates import Candidate
from commlib.bench.plan import DTYPES, Plan
from commlib.bench.worker.benchmarks import Benchmark


@dataclass
class Series:
    """One candidate at one size with one setting, over the rounds."""

    setting: str
    #: The time of one call in each round, among others back to back.
    rounds: list[float] = field(default_factory=list)
    #: The times of calls that were made singly, in all rounds.
    singles: list[float] = field(default_factory=list)
    wrong: int = 0
    is_complete: bool = False

    def add(self, seconds: float, singles: list[float]) -> None:
        self.rounds.append(seconds)
        self.singles += singles

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)


@dataclass(frozen=True)
class Figures:
    """One candidate at one size, with its best setting. Without one, most are None."""

    #: The size that was asked for, and what it came to in whole elements for each rank.
    bytes: int
    actual_bytes: int
    wrong: int
    setting: str | None = None
    seconds: float | None = None
    #: These three are of `calls` single calls.
    mean: float | None = None
    median: float | None = None
    p99: float | None = None
    calls: int = 0
    #: In bytes a second.
    algorithm_bandwidth: float | None = None
    bus_bandwidth: float | None = None
    speedup: float | None = None


class Results:
    def __init__(
        self,
        plan: Plan,
        candidates: list[Candidate],
        benchmark: Benchmark,
        ucx_usage: Mapping[str, set[str]],
    ) -> None:
        self.plan, self.candidates, self.benchmark = plan, candidates, benchmark
        self.sizes = sorted(plan.sizes) if benchmark.is_sized else [0]
        #: What is missing from the figures, and why.
        self.notes: list[str] = []
        #: See `Harness.ucx_usage`.
        self.ucx_usage = ucx_usage
        #: For hello: where each of commlib's ranks ran.
        self.ranks: list[dict[str, Any]] = []
        self._series: defaultdict[tuple[str, int], list[Series]] = defaultdict(list)

    def open(self, candidate: Candidate, setting: str, size: int) -> Series:
        self._series[candidate.name, size].append(series := Series(setting))
        return series

    def series(self, candidate: Candidate, size: int) -> list[Series]:
        return self._series[candidate.name, size]

    def best(self, candidate: Candidate, size: int) -> Series | None:
        """Return the fastest setting among those that were right, and finished every round."""
        valid = [s for s in self.series(candidate, size) if s.is_complete and not s.wrong]
        return min(valid, key=lambda series: series.seconds, default=None)

    def wrong(self, candidate: Candidate, size: int) -> int:
        return sum(series.wrong for series in self.series(candidate, size))

    def speedup(self, candidate: Candidate, size: int) -> float | None:
        """Return the best peer's time over that of a candidate that is no peer."""
        own = None if candidate.is_peer else self.best(candidate, size)
        peers = [self.best(peer, size) for peer in self.candidates if peer.is_peer]
        times = [series.seconds for series in peers if series]
        return min(times) / own.seconds if own and times else None

    def mean_speedup(self, candidate: Candidate) -> float | None:
        """Return the geometric mean over all sizes, or None if one of them has no figure."""
        ratios = [ratio for size in self.sizes if (ratio := self.speedup(candidate, size))]
        return statistics.geometric_mean(ratios) if len(ratios) == len(self.sizes) else None

    def figures(self, candidate: Candidate, size: int) -> Figures:
        benchmark, ranks, itemsize = self.benchmark, self.plan.ranks, DTYPES[self.plan.dtype]
        actual = benchmark.block(size, itemsize, ranks) * itemsize * benchmark.blocks(ranks)
        wrong = self.wrong(candidate, size)
        if (best := self.best(candidate, size)) is None:
            return Figures(size, actual, wrong)
        singles, bandwidth = sorted(best.singles), actual / best.seconds
        has_rate = actual and not self.plan.host_time
        return Figures(
            size,
            actual,
            wrong,
            best.setting,
            best.seconds,
            mean=statistics.fmean(singles),
            median=statistics.median(singles),
            p99=singles[math.ceil(len(singles) * 99 / 100) - 1],
            calls=len(singles),
            algorithm_bandwidth=bandwidth if has_rate else None,
            bus_bandwidth=bandwidth * benchmark.bus_factor(ranks) if has_rate else None,
            speedup=self.speedup(candidate, size),
        )

    @property
    def passed(self) -> bool:
        """Whether no result was wrong, and commlib has a figure for every size."""
        return all(
            not self.wrong(candidate, size) and (candidate.is_peer or self.best(candidate, size))
            for candidate in self.candidates
            for size in self.sizes
        )
