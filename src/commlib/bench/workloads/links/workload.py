"""Times all links, many at once, and then each that seems slow alone."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from commlib._util import checks
from commlib.bench.candidates import Candidate, UnavailableError
from commlib.bench.harness import Harness, Instance, Workload
from commlib.bench.plan import Plan
from commlib.bench.progress import Progress
from commlib.bench.report import Report
from commlib.bench.workers import WorkersError
from commlib.bench.workloads.collectives.workload import check_device, commlib_candidate
from commlib.bench.workloads.links.diagnosis import LinkFigures, LinkResults, Reference, diagnose
from commlib.bench.workloads.links.report import GIGABIT, build_report

#: The rank that sends, and the one that receives.
Pair = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Links(Workload[LinkResults]):
    #: The bytes of the largest message.
    size: int = 16 << 20
    #: How many times less bandwidth than the usual makes a link slow.
    factor: float = 2.0
    #: The Gbit/s under which a link is slow, whatever the others carry.
    min_gbit: float = 0.0

    def __post_init__(self) -> None:
        checks.number("--factor", self.factor, above=1, below=math.inf)
        checks.number("--min-gbit", self.min_gbit, at_least=0, below=math.inf)

    def check(self, plan: Plan) -> None:
        if plan.ranks < 2:
            raise ValueError("links needs at least two ranks")
        check_device(plan)

    def candidates(self, plan: Plan) -> list[Candidate]:
        return [commlib_candidate(plan)]

    def measure(self, harness: Harness, progress: Progress) -> LinkResults:
        plan, instance = harness.plan, harness.instance(harness.candidates[0])
        try:
            instance.start()
        except WorkersError as error:
            raise UnavailableError(f"the ranks did not start: {error}") from None
        firsts = [place for place in instance.ranks if place["local_rank"] == 0]
        names = _names(firsts if len(firsts) > 1 else instance.ranks)
        timer = _PairTimer(instance, names, self.size, plan.seconds)

        links: dict[Pair, LinkFigures] = {}
        steps = list(schedule(list(names)))
        for number, pairs in enumerate(steps):
            progress("all links", 0.9 * number / len(steps))
            links |= timer.time(pairs)
        # A link may only have shared a switch with others, or been timed at a busy moment.
        least = self.min_gbit * GIGABIT
        reference = Reference(links.values(), self.factor, least)
        suspects = [pair for pair, link in links.items() if reference.is_slow(link)]
        for number, pair in enumerate(suspects):
            progress("links that seem slow", 0.9 + 0.1 * number / len(suspects))
            for _ in range(plan.rounds):
                if reference.is_slow(links[pair]):
                    links[pair] = _better(links[pair], timer.time([pair])[pair])

        hosts, found = list(names.values()), [links[pair] for pair in sorted(links)]
        diagnosis = diagnose(hosts, list(filter(reference.is_slow, found)))
        return LinkResults(plan, least, len(firsts) == 1, hosts, found, reference, diagnosis)

    def report(self, results: LinkResults) -> Report:
        return build_report(results)


def schedule(ranks: Sequence[int]) -> Iterator[list[Pair]]:
    """Yield every ordered pair once, as a round-robin tournament: no rank is in two at a time."""
    circle: list[int | None] = [*ranks, *[None] * (len(ranks) % 2)]
    for _ in circle[1:]:
        facing = zip(circle[: len(circle) // 2], reversed(circle), strict=False)
        pairs = [(one, other) for one, other in facing if one is not None and other is not None]
        yield pairs
        yield [(other, one) for one, other in pairs]
        circle.insert(1, circle.pop())


class _PairTimer:
    def __init__(
        self, instance: Instance, names: dict[int, str], size: int, seconds: float
    ) -> None:
        self._instance, self._names, self._size, self._seconds = instance, names, size, seconds

    def time(self, pairs: list[Pair]) -> dict[Pair, LinkFigures]:
        try:
            answers = self._instance.call(
                "link", pairs=pairs, size=self._size, seconds=self._seconds
            )
        except WorkersError as error:
            if len(pairs) > 1:  # Any of them may be the cause.
                return {pair: self.time([pair])[pair] for pair in pairs}
            return {pairs[0]: self._link(pairs[0], error=str(error))}
        by_rank = {answer.pop("rank"): answer for answer in answers}
        return {pair: self._link(pair, **by_rank[pair[0]], **by_rank[pair[1]]) for pair in pairs}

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
    """Return the better of each figure, with the errors and wrong elements of both."""
    if not (old.latency and old.bandwidth and new.latency and new.bandwidth):
        return dataclasses.replace(new, wrong=old.wrong)
    return dataclasses.replace(
        old,
        latency=min(old.latency, new.latency),
        bandwidth=max(old.bandwidth, new.bandwidth),
        wrong=old.wrong + new.wrong,
    )
