"""The options of the collectives, and commlib's candidates."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, replace

from commlib import __version__
from commlib._util import checks
from commlib.bench import ucx
from commlib.bench.candidates import Candidate, Setting, UnavailableError, commlib_run
from commlib.bench.harness import Harness, Workload
from commlib.bench.mpi_settings import KEEP_FREED_MEMORY
from commlib.bench.plan import Plan
from commlib.bench.progress import Progress
from commlib.bench.report import Report
from commlib.bench.worker.collectives.benchmarks import BENCHMARKS, BUFFERS, FRESH, PATTERNS, REUSED
from commlib.bench.workloads.collectives.report import build_report
from commlib.bench.workloads.collectives.results import DTYPES, CollectiveResults
from commlib.bench.workloads.collectives.schedule import SHARED, TENSORS, Schedule
from commlib.settings import Settings


def commlib_candidate(plan: Plan, extra: Mapping[str, str] | None = None) -> Candidate:
    env = {"COMMLIB_TRANSPORT": plan.transport, **ucx.variables(plan), **(extra or {})}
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
    #: Keys of `BUFFERS`.
    buffers: tuple[str, ...] = (REUSED,)
    #: Whether commlib is timed on PyTorch's CPU tensors too.
    tensors: bool = False
    #: The untimed passes on a size's arrays before its first measurement.
    first_calls: int = 40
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
        if unknown := [each for each in self.buffers if each not in BUFFERS]:
            raise ValueError(f"unknown buffers {unknown[0]!r}: choose from {', '.join(BUFFERS)}")
        for size in self.sizes:
            if size % DTYPES[self.dtype]:
                raise ValueError(f"{size} bytes is not a whole number of {self.dtype} elements")

    def check(self, plan: Plan) -> None:
        if plan.device != "cpu" and self.buffers != (REUSED,):
            raise ValueError("rewritten and fresh buffers need --device cpu")
        if plan.device != "cpu" and self.tensors:
            raise ValueError("--tensors needs --device cpu: on others all tensors are PyTorch's")
        if plan.device != "cpu" and any(BENCHMARKS[name] in PATTERNS for name in self.benchmarks):
            raise ValueError("the halo and master benchmarks need --device cpu")
        if self.tensors and importlib.util.find_spec("torch") is None:
            raise UnavailableError("--tensors needs PyTorch in commlib's environment")
        check_device(plan)

    def candidates(self, plan: Plan) -> list[Candidate]:
        """Return commlib on ordinary arrays, on arrays from `comm.empty`, and on tensors."""
        # As the peers do. Page faults on fresh arrays would take many times as long as a call.
        allocates = FRESH in self.buffers or any(BENCHMARKS[b].is_pickled for b in self.benchmarks)
        plain = commlib_candidate(plan, KEEP_FREED_MEMORY if allocates else None)
        found = [plain]
        if plan.transport != "ucx" and plan.device == "cpu":  # Or both would make the same call.
            found.append(replace(plain, name="comm.empty", library=SHARED))
        if self.tensors:
            found.append(replace(plain, name="tensors", library=TENSORS))
        return found

    def measure(self, harness: Harness, progress: Progress) -> list[CollectiveResults]:
        suite: list[CollectiveResults] = []
        for number, name in enumerate(self.benchmarks):
            schedule = Schedule(self, harness, BENCHMARKS[name])
            for label, done in schedule.run():
                progress(label, (number + done) / len(self.benchmarks))
            suite += schedule.results
        return suite

    def report(self, results: list[CollectiveResults]) -> Report:
        options = self.describe(results[0].plan, "benchmarks", "variant", "details")
        return build_report(results, options, self.details)
