"""Times all links, many at once, and then each suspect alone."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from commlib.bench.harness import Harness, Instance
from commlib.bench.links.diagnosis import Criteria, Diagnosis, LinkFigures, Reference, diagnose
from commlib.bench.plan import Plan
from commlib.bench.processes import UnavailableError
from commlib.bench.rounds import Progress
from commlib.bench.workers import WorkersError

#: The rank that sends, and the one that receives.
Pair = tuple[int, int]


@dataclass(frozen=True)
class LinkResults:
    plan: Plan
    criteria: Criteria
    #: Where all ranks are on one host, each stands for a host.
    is_one_host: bool
    hosts: list[str]
    links: list[LinkFigures]
    reference: Reference
    diagnosis: Diagnosis

    @property
    def passed(self) -> bool:
        return not any(x.error or x.wrong or self.reference.is_slow(x) for x in self.links)


def survey(harness: Harness, criteria: Criteria, progress: Progress) -> LinkResults:
    plan, instance = harness.plan, next(harness.instances("links"))
    if plan.ranks < 2:
        raise ValueError("links needs at least two ranks")
    try:
        places = sorted(instance.ask("hello"), key=lambda place: place["rank"])
    except WorkersError as error:
        raise UnavailableError(f"the ranks did not start: {error}") from None
    firsts = [place for place in places if place["local_rank"] == 0]
    names = _names(firsts if len(firsts) > 1 else places)
    timer = _Timer(instance, plan, names)

    links: dict[Pair, LinkFigures] = {}
    turns = list(schedule(list(names)))
    for number, pairs in enumerate(turns):
        progress("all links", 0.9 * number / len(turns))
        links |= timer.time(pairs)
    # A link that shared a switch with others, or met a busy moment, is not a slow link.
    reference = Reference(links.values(), criteria)
    suspects = [pair for pair, link in links.items() if reference.is_slow(link)]
    for number, pair in enumerate(suspects):
        progress("suspects", 0.9 + 0.1 * number / len(suspects))
        for _ in range(plan.rounds):
            if reference.is_slow(links[pair]):
                links[pair] = _better(links[pair], timer.time([pair])[pair])

    hosts, found = list(names.values()), [links[pair] for pair in sorted(links)]
    diagnosis = diagnose(hosts, list(filter(reference.is_slow, found)))
    return LinkResults(plan, criteria, len(firsts) == 1, hosts, found, reference, diagnosis)


def schedule(ranks: Sequence[int]) -> Iterator[list[Pair]]:
    """Yield every ordered pair once, in the turns of a tournament: no rank is in two at a time."""
    circle: list[int | None] = [*ranks, *[None] * (len(ranks) % 2)]
    for _ in circle[1:]:
        facing = zip(circle[: len(circle) // 2], reversed(circle), strict=False)
        pairs = [(one, other) for one, other in facing if one is not None and other is not None]
        yield pairs
        yield [(other, one) for one, other in pairs]
        circle.insert(1, circle.pop())


class _Timer:
    def __init__(self, instance: Instance, plan: Plan, names: dict[int, str]) -> None:
        self._entry, self._plan, self._names = instance, plan, names

    def time(self, pairs: list[Pair]) -> dict[Pair, LinkFigures]:
        plan = self._plan
        try:
            answers = self._entry.ask("link", pairs=pairs, size=plan.sizes[0], seconds=plan.seconds)
        except WorkersError as error:
            if len(pairs) > 1:  # Any of them may be the cause.
                return {pair: self.time([pair])[pair] for pair in pairs}
            return {pairs[0]: self._link(pairs[0], error=str(error))}
        said = {answer.pop("rank"): answer for answer in answers}
        return {pair: self._link(pair, **said[pair[0]], **said[pair[1]]) for pair in pairs}

    def _link(self, pair: Pair, **figures: Any) -> LinkFigures:
        return LinkFigures(self._names[pair[0]], self._names[pair[1]], **figures)


def _names(places: list[dict[str, Any]]) -> dict[int, str]:
    """Name each rank after its host. Containers may share a name, and then the rank is added."""
    counts = Counter(place["host"] for place in places)
    return {
        place["rank"]: place["host"] + f" (rank {place['rank']})" * (counts[place["host"]] > 1)
        for place in places
    }


def _better(old: LinkFigures, new: LinkFigures) -> LinkFigures:
    """Return the better of each figure, but no fault is forgotten."""
    if not (old.latency and old.bandwidth and new.latency and new.bandwidth):
        return dataclasses.replace(new, wrong=old.wrong)
    return dataclasses.replace(
        old,
        latency=min(old.latency, new.latency),
        bandwidth=max(old.bandwidth, new.bandwidth),
        wrong=old.wrong + new.wrong,
    )
