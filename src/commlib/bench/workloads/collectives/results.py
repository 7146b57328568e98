"""What one benchmark of the set has measured, and the figures that follow from it."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from commlib.bench.candidates import Candidate
from commlib.bench.results import Results, Series
from commlib.bench.worker.collectives.benchmarks import REUSED, Benchmark

#: The bytes in one element of each type that can be timed.
DTYPES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "int32": 4, "int64": 8}


@dataclass(eq=False)
class CallSeries(Series):
    """Its rounds are of calls back to back."""

    #: The seconds of calls that were made singly, in all rounds.
    singles: list[float] = field(default_factory=list)
    #: Where buffers are written and read: the seconds of a call with that work, in each round.
    #: `rounds` then has what is left without it, which noise can make negative.
    gross: list[float] = field(default_factory=list)

    @property
    def is_lost_in_noise(self) -> bool:
        return bool(self.gross) and statistics.median(self.rounds) <= 0

    @property
    def seconds(self) -> float:
        return statistics.median(self.gross if self.is_lost_in_noise else self.rounds)


@dataclass(frozen=True)
class Figures:
    """One candidate at one size, with its best setting. Without one, most are None."""

    #: The size that was asked for, and what it came to in whole elements for each rank.
    bytes: int
    actual_bytes: int
    wrong: int
    setting: str | None = None
    seconds: float | None = None
    #: These three are of `calls` single calls, which are made only on reused buffers.
    mean: float | None = None
    median: float | None = None
    p99: float | None = None
    calls: int = 0
    #: In bytes a second.
    algorithm_bandwidth: float | None = None
    bus_bandwidth: float | None = None
    speedup: float | None = None
    #: With the writes and reads of buffers that are not simply reused.
    gross_seconds: float | None = None


@dataclass(kw_only=True)
class CollectiveResults(Results[CallSeries]):
    benchmark: Benchmark
    #: A key of `BUFFERS`.
    buffers: str
    dtype: str
    host_time: bool
    #: See `Harness` for these two.
    missing: Sequence[str]
    ucx_usage: Mapping[str, set[str]]
    #: For hello: where each of commlib's ranks ran.
    ranks: list[dict[str, Any]] = field(default_factory=list)

    @property
    def title(self) -> str:
        name = self.benchmark.name
        return name if self.buffers == REUSED else f"{name}, {self.buffers} buffers"

    def speedup(self, candidate: Candidate, size: int) -> float | None:
        """Return the best peer's time over that of a candidate that is not a peer."""
        own = None if candidate.is_peer else self.best(candidate.name, size)
        peers = [self.best(peer.name, size) for peer in self.candidates if peer.is_peer]
        if any(series and series.is_lost_in_noise for series in [own, *peers]):
            return None
        times = [series.seconds for series in peers if series]
        return min(times) / own.seconds if own and times else None

    def mean_speedup(self, candidate: Candidate) -> float | None:
        """Return the geometric mean over all sizes, or None if one of them has no figure."""
        ratios = [ratio for size in self.sizes if (ratio := self.speedup(candidate, size))]
        return statistics.geometric_mean(ratios) if len(ratios) == len(self.sizes) else None

    def figures(self, candidate: Candidate, size: int) -> Figures:
        benchmark, ranks, itemsize = self.benchmark, self.plan.ranks, DTYPES[self.dtype]
        actual = benchmark.block(size, itemsize, ranks) * itemsize * benchmark.blocks(ranks)
        wrong = self.wrong(candidate.name, size)
        if (best := self.best(candidate.name, size)) is None:
            return Figures(size, actual, wrong)
        singles, bandwidth = sorted(best.singles), actual / best.seconds
        has_rate = actual and not self.host_time
        return Figures(
            size,
            actual,
            wrong,
            best.setting,
            best.seconds,
            mean=statistics.fmean(singles) if singles else None,
            median=statistics.median(singles) if singles else None,
            p99=singles[math.ceil(len(singles) * 99 / 100) - 1] if singles else None,
            calls=len(singles),
            algorithm_bandwidth=bandwidth if has_rate else None,
            bus_bandwidth=bandwidth * benchmark.bus_factor(ranks) if has_rate else None,
            speedup=self.speedup(candidate, size),
            gross_seconds=statistics.median(best.gross) if best.gross else None,
        )
