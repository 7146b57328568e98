"""Checks each setting's weights, times its steps in shuffled rounds, and measures its memory."""

import contextlib
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from commlib._util import checks
from commlib.bench.candidates import Candidate, UnavailableError
from commlib.bench.harness import Harness, Instance, Workload
from commlib.bench.plan import Plan
from commlib.bench.progress import Progress
from commlib.bench.report import Report
from commlib.bench.workers import WorkersError
from commlib.bench.workloads.training import candidates
from commlib.bench.workloads.training.report import build_report
from commlib.bench.workloads.training.results import StepSeries, TrainingResults

#: The default batch on each device. A CPU's is small, so that communication stands out from noise.
BATCHES = {"cpu": 1, "cuda": 512}

# The largest error of a weight, as a share of how far its tensor moved. Rounding gives less than
# a tenth of this, and a gradient that was left out, or summed in place of averaged, over 0.1.
_TOLERANCE = 0.01
_SOAK_PARTS = 10


@dataclass(frozen=True)
class Training(Workload[TrainingResults]):
    runs_in_job = False

    layers: int = 12
    #: Sequences for each rank in a step.
    batch: int = BATCHES["cpu"]
    #: Timed steps in one measurement.
    steps: int = 3
    #: Steps of a tiny model over which the growth of memory is measured.
    soak: int = 10_000

    def __post_init__(self) -> None:
        for name in ("layers", "batch", "steps", "soak"):
            checks.integer(name, getattr(self, name), 1)

    def check(self, plan: Plan) -> None:
        if not find_spec("torch"):
            raise UnavailableError("training needs PyTorch: install pytorch (conda) or torch (pip)")

    def candidates(self, plan: Plan) -> list[Candidate]:
        return candidates.commlib_candidates(plan)

    def measure(self, harness: Harness, progress: Progress) -> TrainingResults:
        """Raise `UnavailableError` if this environment cannot even train with no communication."""
        rounds = harness.plan.rounds
        with tempfile.TemporaryDirectory(prefix="commlib-bench-") as folder:
            schedule = _Schedule(self, harness, f"{folder}/reference.npz")
            progress("training one process on the whole batch", 0)
            schedule.save_reference()
            # Starting takes about as long as the rounds, and those as long as the rest.
            for index, candidate in enumerate(harness.candidates):
                progress(f"starting {candidate.name}", index / len(harness.candidates) / 3)
                schedule.start(candidate)
        for index in range(rounds):
            progress(f"round {index + 1} of {rounds}", (1 + index / rounds) / 3)
            schedule.time_round(index)
        progress("measuring memory", 2 / 3)
        schedule.finish()
        return schedule.results

    def report(self, results: TrainingResults) -> Report:
        unused = "hosts", "transport", "ucx_tls", "seconds"
        return build_report(results, self.describe(results.plan, *unused))


class _Schedule:
    def __init__(self, workload: Training, harness: Harness, reference: str) -> None:
        self.results = TrainingResults(
            plan=harness.plan, candidates=harness.candidates, notes=list(harness.missing)
        )
        self._workload, self._harness, self._reference = workload, harness, reference
        self._running: dict[Instance, StepSeries] = {}

    def save_reference(self) -> None:
        try:
            self._baseline(sys.executable).call("save_reference", path=self._reference)
        except WorkersError as error:
            raise UnavailableError(f"{sys.executable}: {error}") from None

    def start(self, candidate: Candidate) -> None:
        for setting in candidate.settings:
            instance = self._harness.instance(candidate, setting)
            series = StepSeries(candidate, setting.name)
            with self._noting_failure(instance, series):
                series.baseline = self._running[self._baseline(candidate.python)]
                self._build(instance, series)
                self._check_weights(instance, series)

    def time_round(self, index: int) -> None:
        order = list(self._running.items())
        # No candidate always follows the same one, or is always far from its baseline.
        random.Random(index).shuffle(order)
        for instance, series in order:
            with self._noting_failure(instance, series):
                series.rounds.append(max(instance.call("time_step", steps=self._workload.steps)))
                if candidates.times_small_allreduce(instance.candidate, instance.setting):
                    series.small.append(max(instance.call("time_small_allreduce")))

    def finish(self) -> None:
        for instance, series in list(self._running.items()):
            with self._noting_failure(instance, series):
                series.memory = statistics.fmean(instance.call("held_memory"))
                if series.baseline is None:
                    continue
                if len(set(instance.call("checksum"))) > 1:
                    self._mark_wrong(series, "left its ranks with different weights")
                if not series.candidate.is_peer:
                    self._soak(instance, series)

    def _baseline(self, python: str) -> Instance:
        """Return the ranks that only compute in an environment, and start them if need be."""
        instance = self._harness.instance(candidates.baseline(self._harness.plan, python))
        if instance not in self._running:
            self._build(instance, StepSeries(instance.candidate, instance.setting.name))
        return instance

    def _build(self, instance: Instance, series: StepSeries) -> None:
        sizes = {"layers": self._workload.layers, "batch": self._workload.batch}
        self.results.tensors = instance.call("build", **sizes)[0]
        series.version = instance.ranks[0]["version"]
        self.results.series.append(series)
        self._running[instance] = series

    def _check_weights(self, instance: Instance, series: StepSeries) -> None:
        errors = instance.call("weight_error", path=self._reference)
        # Not `max`, which can skip a NaN.
        if bad := [error for error in errors if not error <= _TOLERANCE]:
            self._mark_wrong(
                series, f"missed the weights of one process by {bad[0]:.1%} of their change"
            )
        else:
            series.weight_error = max(errors)

    def _soak(self, instance: Instance, series: StepSeries) -> None:
        instance.call("switch_to_tiny_model")
        parts = [len(range(i, self._workload.soak, _SOAK_PARTS)) for i in range(_SOAK_PARTS)]
        # One part more at the start, in which caches and pools reach their size.
        for steps in [parts[0], *parts]:
            series.soak.append(statistics.fmean(instance.call("memory_after", steps=steps)))

    def _mark_wrong(self, series: StepSeries, reason: str) -> None:
        series.wrong += 1
        self.results.note(f"{series.label} {reason}.")

    @contextlib.contextmanager
    def _noting_failure(self, instance: Instance, series: StepSeries) -> Iterator[None]:
        try:
            yield
        except WorkersError as error:
            series.failed = True
            self.results.note(f"{series.label} failed: {error}")
            self._running.pop(instance, None)
