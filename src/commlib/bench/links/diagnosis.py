"""Tells from the figures of all links which of them, or which hosts, are at fault."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class LinkFigures:
    """One direction between two hosts. It has figures, or else an error."""

    source: str
    target: str
    #: Seconds for half a round trip, and bytes a second.
    latency: float | None = None
    bandwidth: float | None = None
    wrong: int = 0
    error: str | None = None


@dataclass(frozen=True)
class Criteria:
    #: How many times less bandwidth than the usual makes a link slow.
    factor: float = 2.0
    #: The bytes a second under which a link is slow, whatever the others carry.
    least: float = 0.0

    def __post_init__(self) -> None:
        if not 1 < self.factor < math.inf:
            raise ValueError(f"--factor must be a number above 1, not {self.factor}")
        if not 0 <= self.least < math.inf:
            raise ValueError("--min-gbit must be a number that is not negative")


class Reference:
    """What a link is held to."""

    def __init__(self, links: Collection[LinkFigures], criteria: Criteria) -> None:
        # Not the median: one slow host of three spoils two thirds of the links.
        self.bandwidth = _best_quarter([link.bandwidth for link in links], more_is_better=True)
        self.latency = _best_quarter([link.latency for link in links], more_is_better=False)
        self._least = max(criteria.least, (self.bandwidth or 0) / criteria.factor)
        # Latency gets more room, since every switch on the way adds to it.
        self._longest = (self.latency or math.inf) * 2 * criteria.factor

    def is_slow(self, link: LinkFigures) -> bool:
        if link.bandwidth is None or link.latency is None:
            return False
        return link.bandwidth < self._least or link.latency > self._longest


@dataclass(frozen=True)
class Diagnosis:
    #: The hosts that are slow with all others, and whether in "sending", "receiving" or both.
    hosts: dict[str, list[str]]
    #: The slow links that those hosts do not explain.
    links: list[LinkFigures]


def diagnose(hosts: Sequence[str], slow: Sequence[LinkFigures]) -> Diagnosis:
    others = len(hosts) - 1
    # With one partner, or with every link slow, nothing sets a host apart.
    if others < 2 or len(slow) == len(hosts) * others:
        return Diagnosis({}, list(slow))
    counts = Counter(end for link in slow for end in _ends(link))
    blamed = {end for end, count in counts.items() if count == others}
    ways = {h: [way for way in ("sending", "receiving") if (h, way) in blamed] for h in hosts}
    return Diagnosis(
        {host: found for host, found in ways.items() if found},
        [link for link in slow if blamed.isdisjoint(_ends(link))],
    )


def _ends(link: LinkFigures) -> list[tuple[str, str]]:
    return [(link.source, "sending"), (link.target, "receiving")]


def _best_quarter(figures: list[float | None], more_is_better: bool) -> float | None:
    """Return the figure that the best quarter reach."""
    ranked = sorted(filter(None, figures), reverse=more_is_better)
    return ranked[math.ceil(len(ranked) / 4) - 1] if ranked else None
