"""Tells from the figures of all links which of them, or which hosts, are at fault."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from commlib.bench.plan import Plan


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


class Reference:
    """The usual link, which each is compared with."""

    def __init__(self, links: Collection[LinkFigures], factor: float, least: float) -> None:
        """See `Links` for `factor`. `least` is in bytes a second."""
        # Not the median: one slow host of three slows two thirds of the links.
        self.bandwidth = _best_quarter([link.bandwidth for link in links], more_is_better=True)
        self.latency = _best_quarter([link.latency for link in links], more_is_better=False)
        self._least = max(least, (self.bandwidth or 0) / factor)
        # Latency gets more room, since every switch on the way adds to it.
        self._longest = (self.latency or math.inf) * 2 * factor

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
    at_fault = {end for end, count in counts.items() if count == others}
    ways = {h: [way for way in ("sending", "receiving") if (h, way) in at_fault] for h in hosts}
    return Diagnosis(
        {host: found for host, found in ways.items() if found},
        [link for link in slow if at_fault.isdisjoint(_ends(link))],
    )


def _ends(link: LinkFigures) -> list[tuple[str, str]]:
    return [(link.source, "sending"), (link.target, "receiving")]


def _best_quarter(figures: list[float | None], more_is_better: bool) -> float | None:
    """Return the figure that the best quarter reach."""
    ranked = sorted(filter(None, figures), reverse=more_is_better)
    return ranked[math.ceil(len(ranked) / 4) - 1] if ranked else None


@dataclass(frozen=True)
class LinkResults:
    plan: Plan
    min_bandwidth: float
    #: If all ranks are on one host, each is treated as a host.
    is_one_host: bool
    hosts: list[str]
    links: list[LinkFigures]
    reference: Reference
    diagnosis: Diagnosis

    @property
    def passed(self) -> bool:
        return not any(x.error or x.wrong or self.reference.is_slow(x) for x in self.links)
