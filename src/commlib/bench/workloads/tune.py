"""`commlib bench tune`: measures which thresholds suit a job's hosts, and writes them to a file."""

import itertools
import math
import os
import shlex
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from commlib import __version__
from commlib.bench import ucx
from commlib.bench.candidates import Candidate, Setting, commlib_run
from commlib.bench.harness import Harness, Workload
from commlib.bench.plan import Plan
from commlib.bench.progress import Progress
from commlib.bench.report import Report, Table, check_writable, format_ratio
from commlib.bench.sizes import format_size
from commlib.bench.worker.protocol import TUNE

# What a value must gain over the default, twice. Less than that may be noise.
_GAIN = 1.05
# A least size that no tensor reaches.
_NEVER = 1 << 40
_K, _M = 1 << 10, 1 << 20


class Threshold(NamedTuple):
    name: str
    #: Whether it matters with this transport and number of hosts.
    applies: Callable[[str, int], bool]
    values: Sequence[int]
    #: The collectives whose time it decides, at these sizes for a number of ranks.
    calls: Sequence[str]
    sizes: Callable[[int], Sequence[int]]


class BestValue(NamedTuple):
    #: How many times as fast as the default it was.
    gain: float
    value: int


@dataclass
class TuningResults:
    ranks: int
    hosts: int
    transport: str
    #: By the threshold's name.
    best: dict[str, BestValue] = field(default_factory=dict)

    @property
    def kept(self) -> dict[str, int]:
        return {name: each.value for name, each in self.best.items() if each.gain >= _GAIN}


def _in_memory(transport: str, hosts: int) -> bool:
    return transport == "shm"


def _between(fewest: int) -> Callable[[str, int], bool]:
    return lambda transport, hosts: transport != "shm" and hosts >= fewest


def _fourfold(first: int, count: int) -> list[int]:
    return [first << 2 * step for step in range(count)]


_SUMS, _LARGE = ["allreduce"], _fourfold(256 * _K, 4)
_INLINE, _TOTALS, _CELLS = _fourfold(256, 4), _fourfold(2 * _K, 4), _fourfold(4 * _K, 5)
_THRESHOLDS = [
    Threshold("shm_ride", _in_memory, _INLINE, _SUMS, lambda _: _INLINE),
    Threshold("shm_step", _in_memory, _fourfold(64 * _K, 3), _SUMS, lambda _: _LARGE),
    Threshold(
        "shm_piece", _in_memory, _fourfold(16 * _K, 4), ["broadcast", "alltoall"], lambda _: _LARGE
    ),
    Threshold(
        "shm_direct", _in_memory, [32 * _K, _M, _NEVER], ["broadcast", "alltoall"], lambda _: _LARGE
    ),
    # These two are compared with a rank's part. Each size lies just under one of the values.
    Threshold("ride_total", _between(1), _TOTALS, _SUMS, lambda n: [x // n for x in _TOTALS]),
    Threshold("ring_cell", _between(4), _CELLS, _SUMS, lambda n: [x * n // 2 for x in _CELLS]),
    Threshold(
        "ring_piece", _between(2), _fourfold(96 * _K, 3), _SUMS, lambda n: [n * _M // 4, 2 * n * _M]
    ),
    Threshold(
        "chain_broadcast", _between(3), [256 * _K, 16 * _M], ["broadcast"], lambda _: [_M, 8 * _M]
    ),
]


@dataclass(frozen=True)
class Tune(Workload[TuningResults]):
    output: str = "commlib-tuning.json"

    def check(self, plan: Plan) -> None:
        if self.output == "-" or (os.path.exists(self.output) and not os.path.isfile(self.output)):
            raise ValueError(f"the output must be an ordinary file, not {self.output!r}")
        if plan.ranks < 2:
            raise ValueError("tuning needs at least two ranks")

    def candidates(self, plan: Plan) -> list[Candidate]:
        env, options = ucx.variables(plan), {"transport": plan.transport, "timeout": plan.timeout}
        setting = Setting("default", commlib_run(plan, env), env, options)
        return [Candidate("commlib", program=TUNE, settings=[setting])]

    def measure(self, harness: Harness, progress: Progress) -> TuningResults:
        """Try each threshold, together with those that were kept before it."""
        if harness.reports:
            check_writable(self.output)
        instance = harness.instance(harness.candidates[0])
        instance.timeout = math.inf  # The plan's timeout bounds each collective of a call.
        instance.start()
        hosts = sum(rank["local_rank"] == 0 for rank in instance.ranks)
        results = TuningResults(harness.plan.ranks, hosts, instance.ranks[0]["transport"])
        relevant = [each for each in _THRESHOLDS if each.applies(results.transport, hosts)]
        for number, threshold in enumerate(relevant):
            progress(f"timing {threshold.name}", number / len(relevant))
            best = _best_value(harness, results.kept, threshold, threshold.values)
            if best.gain >= _GAIN:  # Of several, one may have won by chance.
                best = min(best, _best_value(harness, results.kept, threshold, [best.value]))
            results.best[threshold.name] = best
        return results

    def report(self, results: TuningResults) -> Report:
        from commlib.communicator import tuning  # It imports NumPy.

        about = {name: getattr(results, name) for name in ("ranks", "hosts", "transport")}
        tuning.write(self.output, results.kept, about | {"commlib": __version__})
        table = Table("threshold", "best value", "gain", "")
        for name, (gain, value) in results.best.items():
            shown = "never" if value == _NEVER else format_size(value)
            decision = "kept" if name in results.kept else "the default stays"
            table.add_row(name, shown, format_ratio(gain), decision)
        same = (
            [] if results.kept else ["The defaults suit these hosts, so the file changes nothing."]
        )
        usage = f"To use it: export COMMLIB_TUNING={shlex.quote(os.path.abspath(self.output))}"
        return Report(passed=True, text=[table, *same, usage])


def _best_value(
    harness: Harness, kept: Mapping[str, int], threshold: Threshold, values: Sequence[int]
) -> BestValue:
    """A value's gain is the geometric mean, over the cases, of the rounds' median ratio."""
    plan = harness.plan
    by_case = harness.instance(harness.candidates[0]).call(
        "measure",
        choices=[kept, *({**kept, threshold.name: value} for value in values)],
        cases=list(itertools.product(threshold.calls, threshold.sizes(plan.ranks))),
        rounds=plan.rounds,
        seconds=plan.seconds,
    )[0]

    def gain(choice: int) -> float:
        return statistics.geometric_mean(
            statistics.median(times[0] / times[choice] for times in rounds) for rounds in by_case
        )

    return max(BestValue(gain(choice), value) for choice, value in enumerate(values, 1))
