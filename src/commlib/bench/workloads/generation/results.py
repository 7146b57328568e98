"""What the generation benchmark has measured."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from commlib.bench.results import Results, Series
from commlib.bench.worker.generation.shape import Shape

OURS, PEER, ALONE = "commlib", "Gloo", "one process"


@dataclass(eq=False)
class TokenSeries(Series):
    """Its rounds are of one step, which adds a token to each sequence."""

    version: str = ""
    #: The seconds until the first token, in each round.
    prompt: list[float] = field(default_factory=list)
    #: The seconds of a step that are spent in collectives, on the average rank.
    in_calls: list[float] = field(default_factory=list)
    #: The same for the rank that is shortest in each call, and so waits least for the others.
    without_waiting: list[float] = field(default_factory=list)

    def add_round(self, ranks: list[dict[str, Any]], steps: int) -> None:
        calls = list(zip(*(rank["calls"] for rank in ranks), strict=True))
        self.rounds.append(max(rank["seconds"] for rank in ranks) / steps)
        self.prompt.append(max(rank["prompt_seconds"] for rank in ranks))
        self.in_calls.append(sum(map(statistics.fmean, calls)) / steps)
        self.without_waiting.append(sum(map(min, calls)) / steps)


@dataclass(kw_only=True)
class GenerationResults(Results[TokenSeries]):
    shape: Shape
    batch: int
    #: The tokens of each sequence, from one process on one thread.
    text: list[list[int]] = field(default_factory=list)

    def rate(self, series: TokenSeries) -> float | None:
        """Return the tokens a second, of all sequences together."""
        return self.batch / series.seconds if series.is_valid else None

    def speedup(self, series: TokenSeries) -> float | None:
        """Return the rate over that of the peer's best setting."""
        peer = self.best(PEER)
        return peer.seconds / series.seconds if peer and series.is_valid else None
