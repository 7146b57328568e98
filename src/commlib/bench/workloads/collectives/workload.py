"""Measures the candidates in short rounds, so that all see the same changes of load."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from commlib import __version__
from commlib._util import checks
from commlib.bench import ucx
from commlib.bench.candidates import Candidate, Setting, UnavailableError, commlib_run
from commlib.bench.harness import Harness, Instance, Workload
from commlib.bench.plan import Plan
from commlib.bench.progress import Progress
from commlib.bench.report import Report
from commlib.bench.sizes import format_size
from commlib.bench.worker.collectives.benchmarks import BENCHMARKS, HELLO, Benchmark
from commlib.bench.worker.protocol import UnsupportedError
from commlib.bench.workers import WorkersError
from commlib.bench.workloads.collectives.report import build_report
from commlib.bench.workloads.collectives.results import DTYPES, CallSeries, CollectiveResults
from commlib.settings import Settings


def commlib_candidate(plan: Plan) -> Candidate:
    env = {"COMMLIB_TRANSPORT": plan.transport, **ucx.variables(plan)}
    setting = Setting("tuned" if Settings.load().tuning else "default", commlib_run(plan, env), env)
    return Candidate("commlib", "commlib", settings=[setting], version=f"commlib {__version__}")


def check_device(plan: Plan) -> None:
    if plan.device != "cpu" and not plan.hosts:
        from commlib.bench.worker.collectives.devices import count_devices  # It imports NumPy.

        try:
            count_devices(plan.device)
        except LookupError as error:
            raise UnavailableError(str(error)) from None


@dataclass(frozen=True)
class Collectives(Workload[list[CollectiveResults]]):
    #: Keys of `BENCHMARKS`.
    benchmarks: tuple[str, ...] = ("allreduce",)
    sizes: tuple[int, ...] = (8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20)
    dtype: str = "float32"
    #: The untimed and the timed passes of a measurement, or None to fit them to `Plan.seconds`.
    warmup: int | None = None
    iterations: int | None = None
    #: Whether the clock stops when a call returns, and not when the device has finished it.
    host_time: bool = False
    #: Selects other calls of the libraries that have them: see `Library.calls`.
    variant: str = ""
    #: Whether the tables have every figure of the peers too.
    details: bool = False

    def __post_init__(self) -> None:
        for name, least in [("warmup", 0), ("iterations", 1)]:
            if (count := getattr(self, name)) is not None:
                checks.integer(name, count, least)
        for size in self.sizes:
            if size % DTYPES[self.dtype]:
                raise ValueError(f"{size} bytes is not a whole number of {self.dtype} elements")

    def check(self, plan: Plan) -> None:
        check_device(plan)

    def candidates(self, plan: Plan) -> list[Candidate]:
        """Return commlib on ordinary arrays, and for allreduce on arrays from `comm.empty`."""
        plain = commlib_candidate(plan)
        if plan.transport == "ucx" or plan.device != "cpu":  # Both would make the same call.
            return [plain]
        settings = [replace(plain.settings[0], only="allreduce")]
        shared = replace(plain, name="comm.empty", library="commlib-shared", settings=settings)
        return [plain, shared]

    def measure(self, harness: Harness, progress: Progress) -> list[CollectiveResults]:
        suite: list[CollectiveResults] = []
        for name in self.benchmarks:
            schedule = _Schedule(self, harness, BENCHMARKS[name])
            for label, done in schedule.run():
                progress(label, (len(suite) + done) / len(self.benchmarks))
            suite.append(schedule.results)
        return suite

    def report(self, results: list[CollectiveResults]) -> Report:
        options = self.describe(results[0].plan, "benchmarks", "variant", "details")
        return build_report(results, options, self.details)


class _Schedule:
    """One benchmark. An instance that fails or times out is not called again."""

    def __init__(self, workload: Collectives, harness: Harness, benchmark: Benchmark) -> None:
        self._workload, self._plan, self._benchmark = workload, harness.plan, benchmark
        self._instances = [
            harness.instance(candidate, setting)
            for candidate in harness.candidates
            for setting in candidate.settings
            if setting.only in (None, benchmark.name)
        ]
        #: Of the size that is being measured.
        self._series: dict[Instance, CallSeries] = {}
        names = {instance.candidate.name for instance in self._instances}
        self.results = CollectiveResults(
            plan=harness.plan,
            candidates=[each for each in harness.candidates if each.name in names],
            sizes=sorted(workload.sizes) if benchmark.is_sized else [0],
            notes=list(harness.missing),
            benchmark=benchmark,
            dtype=workload.dtype,
            host_time=workload.host_time,
            missing=harness.missing,
            ucx_usage=harness.ucx_usage,
        )

    def run(self) -> Iterator[tuple[str, float]]:
        """Yield a label and the fraction that is done, before each round."""
        name, sizes = self._benchmark.name, self.results.sizes
        if self._benchmark.pairs and self._plan.ranks < 2:
            self.results.note(f"{name} needs at least two ranks.")
            return
        for number, size in enumerate(sizes):
            self._series = {
                each: CallSeries(each.candidate, each.setting.name, size)
                for each in self._instances
            }
            self.results.series += self._series.values()
            label = f"{name}, {format_size(size)}" if size else name
            yield label, number / len(sizes)
            if self._benchmark is HELLO:
                self._time_start()
            else:
                yield from ((label, (number + done) / len(sizes)) for done in self._time(size))

    def _time_start(self) -> None:
        self._prepare("allreduce", 8)
        for instance in self._instances:
            # The last rank to start waits for no other.
            seconds = min(rank["seconds"] for rank in instance.ranks)
            self._series[instance].rounds.append(seconds)
            self._series[instance].singles.append(seconds)
            self.results.ranks = self.results.ranks or instance.ranks

    def _time(self, size: int) -> Iterator[float]:
        plan, workload, benchmark = self._plan, self._workload, self._benchmark
        self._prepare(benchmark.name, size)
        pace = {"warmup": workload.warmup, "iterations": workload.iterations}
        messages = benchmark.legs * benchmark.window(size or 1)
        for number in range(plan.rounds):
            yield number / plan.rounds
            for series, ranks in self._call_each("measure", seconds=plan.seconds, **pace):
                # Each figure is the slowest rank's, for one call or one message.
                series.rounds.append(max(rank["seconds"] for rank in ranks) / messages)
                singles = zip(*(rank["singles"] for rank in ranks), strict=True)
                series.singles += [max(times) / messages for times in singles]
        for series, wrong in self._call_each("finish"):
            series.wrong += sum(wrong)
        for series in self._series.values():
            if series.wrong:
                where = format_size(size)
                self.results.note(f"{series.label} got {series.wrong} elements wrong at {where}.")

    def _prepare(self, benchmark: str, size: int) -> None:
        options = {
            name: getattr(self._workload, name) for name in ("dtype", "host_time", "variant")
        }
        for series, wrong in self._call_each("prepare", benchmark=benchmark, size=size, **options):
            series.wrong += sum(wrong)

    def _call_each(self, method: str, **arguments: Any) -> Iterator[tuple[CallSeries, list[Any]]]:
        for instance in self._instances.copy():
            series = self._series[instance]
            try:
                yield series, instance.call(method, **arguments)
                continue
            except UnsupportedError as error:
                self.results.note(f"{instance.candidate.name} {error}.")
            except WorkersError as error:
                where = f" from {format_size(series.size)} up" if series.size else ""
                self.results.note(f"{series.label} failed{where}: {error}")
            series.failed = True
            self._instances.remove(instance)
