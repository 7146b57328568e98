"""Measures the candidates in short rounds, so that all see the same changes of load."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from commlib.bench.candidates import Candidate
from commlib.bench.harness import Harness, Instance
from commlib.bench.sizes import format_size
from commlib.bench.worker.collectives.benchmarks import FRESH, HELLO, REUSED, Benchmark
from commlib.bench.worker.protocol import UnsupportedError
from commlib.bench.workers import WorkersError
from commlib.bench.workloads.collectives.results import CallSeries, CollectiveResults

if TYPE_CHECKING:
    from commlib.bench.workloads.collectives.workload import Collectives

#: The libraries that are commlib on other kinds of buffer than ordinary arrays.
SHARED, TENSORS = "commlib-shared", "commlib-tensors"

# After that many rounds, a peer's setting is measured no further if its best round took this many
# times as long as the worst round of another.
_FAR_BEHIND, _FEWEST_ROUNDS = 1.5, 3


class Schedule:
    """One benchmark. An instance that fails or times out is not called again."""

    def __init__(self, workload: "Collectives", harness: Harness, benchmark: Benchmark) -> None:
        self._workload, self._plan, self._benchmark = workload, harness.plan, benchmark
        notes = list(harness.missing)
        #: One for each way to treat the buffers. They share their notes.
        self.results = [
            CollectiveResults(
                plan=harness.plan,
                candidates=[each for each in harness.candidates if self._takes_part(each, buffers)],
                sizes=sorted(workload.sizes) if benchmark.is_sized else [0],
                notes=notes,
                benchmark=benchmark,
                buffers=buffers,
                dtype=workload.dtype,
                host_time=workload.host_time,
                missing=harness.missing,
                ucx_usage=harness.ucx_usage,
            )
            for buffers in (workload.buffers if benchmark.has_buffers else [REUSED])
        ]
        self._note = self.results[0].note
        self._instances = [
            harness.instance(candidate, setting)
            for candidate in harness.candidates
            for setting in candidate.settings
            if setting.only in (None, benchmark.name)
            and any(candidate in each.candidates for each in self.results)
        ]
        #: The size that is being measured, and each instance's series at it that are not finished.
        self._size = 0
        self._series: dict[Instance, list[CallSeries]] = {}

    def run(self) -> Iterator[tuple[str, float]]:
        """Yield a label and the fraction that is done, before each round."""
        name, sizes = self._benchmark.name, self.results[0].sizes
        if self._benchmark.pairs and self._plan.ranks < 2:
            self._note(f"{name} needs at least two ranks.")
            return
        for number, size in enumerate(sizes):
            self._add_series(size)
            label = f"{name}, {format_size(size)}" if size else name
            yield label, number / len(sizes)
            if self._benchmark is HELLO:
                self._time_start()
                continue
            self._prepare(name, size)
            self._warm_up()
            for index, results in enumerate(self.results):
                for done in self._time(results):
                    yield label, (number + (index + done) / len(self.results)) / len(sizes)
            self._call_each(self._instances, "release")

    def _takes_part(self, candidate: Candidate, buffers: str) -> bool:
        if candidate.library in (SHARED, TENSORS) and not self._benchmark.has_buffers:
            return False
        # `comm.empty` is a collective, for arrays that a program keeps.
        if candidate.library == SHARED and buffers == FRESH:
            return False
        return any(each.only in (None, self._benchmark.name) for each in candidate.settings)

    def _add_series(self, size: int) -> None:
        self._size, self._series = size, {each: [] for each in self._instances}
        for results in self.results:
            for instance in self._instances_of(results):
                results.series.append(CallSeries(instance.candidate, instance.setting.name, size))
                self._series[instance].append(results.series[-1])

    def _instances_of(self, results: CollectiveResults) -> list[Instance]:
        return [each for each in self._instances if each.candidate in results.candidates]

    def _time_start(self) -> None:
        self._prepare("allreduce", 8)
        (results,) = self.results
        for instance in self._instances:
            # The last rank to start waits for no other.
            seconds = min(rank["seconds"] for rank in instance.ranks)
            self._series[instance][0].rounds.append(seconds)
            self._series[instance][0].singles.append(seconds)
            results.ranks = results.ranks or instance.ranks

    def _prepare(self, benchmark: str, size: int) -> None:
        options = {
            name: getattr(self._workload, name) for name in ("dtype", "host_time", "variant")
        }
        found = self._call_each(
            self._instances, "prepare", benchmark=benchmark, size=size, **options
        )
        for instance, wrong in found.items():
            for series in self._series[instance]:
                series.wrong += sum(wrong)

    def _warm_up(self) -> None:
        """A slow library stops early, and its last call still has the whole timeout."""
        passes, seconds = self._workload.first_calls, self._plan.timeout / 2
        found = self._call_each(self._instances, "warm_up", seconds, passes=passes, seconds=seconds)
        for instance, made in found.items():
            if made[0] < passes:
                self._note(
                    f"{instance.label} made only {made[0]} of its {passes} untimed calls at "
                    f"{format_size(self._size)}, in half of --timeout."
                )

    def _time(self, results: CollectiveResults) -> Iterator[float]:
        plan, workload, benchmark = self._plan, self._workload, self._benchmark
        pace = {"warmup": workload.warmup, "iterations": workload.iterations}
        messages = benchmark.legs * benchmark.window(self._size or 1)

        def call(method: str, **arguments: Any) -> dict[Instance, list[Any]]:
            return self._call_each(self._instances_of(results), method, **arguments)

        call("select", buffers=results.buffers)
        behind: set[Instance] = set()
        for number in range(plan.rounds):
            yield number / plan.rounds
            if number == _FEWEST_ROUNDS:
                behind = self._far_behind(results)
            due = [each for each in self._instances_of(results) if each not in behind]
            found = self._call_each(due, "measure", seconds=plan.seconds, **pace)
            for instance, ranks in found.items():
                _add_round(self._series[instance][0], ranks, messages)
        for instance, wrong in call("verify").items():
            self._series[instance].pop(0).wrong += sum(wrong)
        self._note_faults(results)

    def _far_behind(self, results: CollectiveResults) -> set[Instance]:
        """Return the peers' settings that cannot decide a speed-up."""
        peers = [each for each in self._instances_of(results) if each.candidate.is_peer]
        series = {each: self._series[each][0] for each in peers}
        # Noise can make a difference of two times seem small, but not the time that includes both.
        times = {each: one.gross or one.rounds for each, one in series.items() if one.is_valid}
        fastest = min(map(max, times.values()), default=0)
        return {each for each in times if min(times[each]) > _FAR_BEHIND * fastest}

    def _note_faults(self, results: CollectiveResults) -> None:
        where = format_size(self._size)
        where += "" if results.buffers == REUSED else f" on {results.buffers} buffers"
        for candidate in results.candidates:
            for series in results.of(candidate.name, self._size):
                if series.wrong:
                    self._note(f"{series.label} got {series.wrong} elements wrong at {where}.")
            if (best := results.best(candidate.name, self._size)) and best.is_lost_in_noise:
                self._note(
                    f"{candidate.name} has its gross time at {where}: noise hid the call's own."
                )

    def _call_each(
        self, instances: Sequence[Instance], method: str, extra: float = 0, /, **arguments: Any
    ) -> dict[Instance, list[Any]]:
        """Return the replies of those that did not fail. `extra` is added to their timeout."""
        replies = {}
        for instance in list(instances):
            try:
                replies[instance] = instance.call(method, extra, **arguments)
                continue
            except UnsupportedError as error:
                self._note(f"{instance.candidate.name} {error}.")
            except WorkersError as error:
                where = f" from {format_size(self._size)} up" if self._size else ""
                self._note(f"{instance.label} failed{where}: {error}")
            for series in self._series[instance]:
                series.failed = True
            self._instances.remove(instance)
        return replies


def _add_round(series: CallSeries, ranks: list[dict[str, Any]], messages: int) -> None:
    """Each figure is the slowest rank's, for one call or one message."""
    seconds = max(rank["seconds"] for rank in ranks) / messages
    if "baseline" in ranks[0]:
        series.gross.append(seconds)
        series.rounds.append(seconds - max(rank["baseline"] for rank in ranks) / messages)
    else:
        series.rounds.append(seconds)
        singles = zip(*(rank["singles"] for rank in ranks), strict=True)
        series.singles += [max(times) / messages for times in singles]
