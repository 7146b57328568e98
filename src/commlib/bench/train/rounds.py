"""Keeps every candidate's ranks alive, and lets them work one at a time."""

import contextlib
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from commlib.bench import processes
from commlib.bench.processes import UnavailableError
from commlib.bench.train.candidates import Candidate, baseline
from commlib.bench.train.plan import Plan
from commlib.bench.train.results import TOLERANCE, Results, Series
from commlib.bench.train.worker.protocol import WorkerSpec
from commlib.bench.train.workers import WORKER, Workers, WorkersError

_SOAK_PARTS = 10


def run_rounds(
    plan: Plan,
    candidates: list[Candidate],
    progress: Callable[[str, float], None] = lambda label, fraction: None,
) -> Results:
    """Check, time and weigh every setting of every candidate.

    Raises `UnavailableError` if this environment cannot even train with no communication.
    """
    with processes.scratch() as folder, contextlib.ExitStack() as stack:
        turns = _Schedule(plan, folder / "reference.npz", stack)
        progress("training one process on the whole batch", 0)
        turns.save_reference()
        # Starting takes about as long as the rounds, and those as long as the rest.
        for index, candidate in enumerate(candidates):
            progress(f"starting {candidate.name}", index / len(candidates) / 3)
            turns.start(candidate)
        for index in range(plan.rounds):
            progress(f"round {index + 1} of {plan.rounds}", (1 + index / plan.rounds) / 3)
            turns.time_round(index)
        progress("measuring memory", 2 / 3)
        turns.finish()
    return turns.results


class _Schedule:
    def __init__(self, plan: Plan, reference: Path, stack: contextlib.ExitStack) -> None:
        self.results = Results(plan)
        self._plan, self._reference, self._stack = plan, reference, stack
        self._workers: dict[Series, Workers] = {}

    def save_reference(self) -> None:
        try:
            self._baseline(sys.executable).ask("save_reference", path=str(self._reference))
        except WorkersError as error:
            raise UnavailableError(f"{sys.executable}: {error}") from None

    def start(self, candidate: Candidate) -> None:
        for setting in candidate.settings:
            series = Series(candidate, setting)
            try:
                self._baseline(candidate.python)
                workers = self._launch(series)
            except (WorkersError, UnavailableError) as error:
                if not self.results.of(candidate.library):
                    note = f"{candidate.name} is missing: {candidate.python}: {error}"
                    self.results.notes.append(note)
                    return
                self.results.notes.append(f"{series.label} failed: {error}")
            else:
                with self._noting_failure(series):
                    self._check_weights(series, workers)

    def time_round(self, index: int) -> None:
        order = list(self._workers.items())
        # No candidate always follows the same one, or always lies far from its baseline.
        random.Random(index).shuffle(order)
        for series, workers in order:
            with self._noting_failure(series):
                series.steps.append(max(workers.ask("time_step", steps=self._plan.steps)))
                if series.setting.times_small_allreduce:
                    series.small.append(max(workers.ask("time_small_allreduce")))

    def finish(self) -> None:
        for series, workers in list(self._workers.items()):
            with self._noting_failure(series):
                series.memory = statistics.fmean(workers.ask("held_memory"))
                if series.candidate.library == "none":
                    continue
                if len(set(workers.ask("checksum"))) > 1:
                    self._wrong(series, "left its ranks with different weights")
                if not series.candidate.is_peer:
                    self._soak(series, workers)

    def _baseline(self, python: str) -> Workers:
        """Return the ranks that only compute in an environment, and start them if need be."""
        candidate = baseline(self._plan, python)
        running = (
            workers for series, workers in self._workers.items() if series.candidate == candidate
        )
        return next(running, None) or self._launch(Series(candidate, candidate.settings[0]))

    def _launch(self, series: Series) -> Workers:
        plan, candidate, setting = self._plan, series.candidate, series.setting
        spec = WorkerSpec(
            candidate.library,
            dict(setting.options),
            plan.ranks,
            plan.device,
            plan.layers,
            plan.batch,
            setting.cores,
            share_gpus=plan.share_gpus,
        )
        command = [*setting.launcher, candidate.python, *WORKER]
        workers = Workers(spec, command, setting.env, plan.timeout, polls=spec.library == "horovod")
        self._stack.callback(workers.close)
        try:
            facts = workers.ask("describe")[0]
        except WorkersError:
            workers.close()
            raise
        series.version = facts["version"]
        self.results.tensors, self.results.gradient_bytes = facts["tensors"], facts["bytes"]
        self.results.series.append(series)
        self._workers[series] = workers
        return workers

    def _check_weights(self, series: Series, workers: Workers) -> None:
        errors = workers.ask("weight_error", path=str(self._reference))
        # Not `max`, which can pass over a NaN.
        if bad := [error for error in errors if not error <= TOLERANCE]:
            self._wrong(
                series, f"missed the weights of one process by {bad[0]:.1%} of their change"
            )
        else:
            series.weight_error = max(errors)

    def _soak(self, series: Series, workers: Workers) -> None:
        workers.ask("switch_to_tiny_model")
        parts = [len(range(i, self._plan.soak, _SOAK_PARTS)) for i in range(_SOAK_PARTS)]
        # One part more at the start, in which caches and pools reach their size.
        for steps in [parts[0], *parts]:
            series.soak.append(statistics.fmean(workers.ask("memory_after", steps=steps)))

    def _wrong(self, series: Series, reason: str) -> None:
        series.wrong = True
        self.results.notes.append(f"{series.label} {reason}.")

    @contextlib.contextmanager
    def _noting_failure(self, series: Series) -> Iterator[None]:
        try:
            yield
        except WorkersError as error:
            series.failed = True
            self.results.notes.append(f"{series.label} failed: {error}")
            self._workers.pop(series).close()
