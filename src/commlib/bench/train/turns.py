"""Keeps every contender's ranks alive, and lets them work one at a time."""

import contextlib
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from commlib.bench import processes
from commlib.bench.processes import UnavailableError
from commlib.bench.train.contenders import Contender, baseline
from commlib.bench.train.crew import WORKER, Crew, CrewError
from commlib.bench.train.plan import Plan
from commlib.bench.train.results import TOLERANCE, Results, Series
from commlib.bench.train.worker.protocol import Job

_SOAK_PARTS = 10


def take_turns(
    plan: Plan,
    contenders: list[Contender],
    progress: Callable[[str, float], None] = lambda label, fraction: None,
) -> Results:
    """Check, time and weigh every setting of every contender.

    Raises `UnavailableError` if this environment cannot even train with no communication.
    """
    with processes.scratch() as folder, contextlib.ExitStack() as stack:
        turns = _Turns(plan, folder / "reference.npz", stack)
        progress("training one process on the whole batch", 0)
        turns.save_reference()
        # Starting takes about as long as the rounds, and those as long as the rest.
        for index, contender in enumerate(contenders):
            progress(f"starting {contender.name}", index / len(contenders) / 3)
            turns.start(contender)
        for index in range(plan.rounds):
            progress(f"round {index + 1} of {plan.rounds}", (1 + index / plan.rounds) / 3)
            turns.time_round(index)
        progress("measuring memory", 2 / 3)
        turns.finish()
    return turns.results


class _Turns:
    def __init__(self, plan: Plan, reference: Path, stack: contextlib.ExitStack) -> None:
        self.results = Results(plan)
        self._plan, self._reference, self._stack = plan, reference, stack
        self._crews: dict[Series, Crew] = {}

    def save_reference(self) -> None:
        try:
            self._baseline(sys.executable).ask("save_reference", path=str(self._reference))
        except CrewError as error:
            raise UnavailableError(f"{sys.executable}: {error}") from None

    def start(self, contender: Contender) -> None:
        for setting in contender.settings:
            series = Series(contender, setting)
            try:
                self._baseline(contender.python)
                crew = self._launch(series)
            except (CrewError, UnavailableError) as error:
                if not self.results.of(contender.library):
                    note = f"{contender.name} is missing: {contender.python}: {error}"
                    self.results.notes.append(note)
                    return
                self.results.notes.append(f"{series.label} failed: {error}")
            else:
                with self._noting_failure(series):
                    self._check_weights(series, crew)

    def time_round(self, index: int) -> None:
        order = list(self._crews.items())
        # No contender always follows the same one, or always lies far from its baseline.
        random.Random(index).shuffle(order)
        for series, crew in order:
            with self._noting_failure(series):
                series.steps.append(max(crew.ask("time_step", steps=self._plan.steps)))
                if series.setting.times_small_allreduce:
                    series.small.append(max(crew.ask("time_small_allreduce")))

    def finish(self) -> None:
        for series, crew in list(self._crews.items()):
            with self._noting_failure(series):
                series.memory = statistics.fmean(crew.ask("held_memory"))
                if series.contender.library == "none":
                    continue
                if len(set(crew.ask("checksum"))) > 1:
                    self._wrong(series, "left its ranks with different weights")
                if not series.contender.is_peer:
                    self._soak(series, crew)

    def _baseline(self, python: str) -> Crew:
        """Return the ranks that only compute in an environment, and start them if need be."""
        contender = baseline(self._plan, python)
        running = (crew for series, crew in self._crews.items() if series.contender == contender)
        return next(running, None) or self._launch(Series(contender, contender.settings[0]))

    def _launch(self, series: Series) -> Crew:
        plan, contender, setting = self._plan, series.contender, series.setting
        job = Job(
            contender.library,
            dict(setting.options),
            plan.ranks,
            plan.device,
            plan.layers,
            plan.batch,
            setting.cores,
            share_gpus=plan.share_gpus,
        )
        command = [*setting.launcher, contender.python, *WORKER]
        crew = Crew(job, command, setting.env, plan.timeout, polls=job.library == "horovod")
        self._stack.callback(crew.close)
        try:
            facts = crew.ask("describe")[0]
        except CrewError:
            crew.close()
            raise
        series.version = facts["version"]
        self.results.tensors, self.results.gradient_bytes = facts["tensors"], facts["bytes"]
        self.results.series.append(series)
        self._crews[series] = crew
        return crew

    def _check_weights(self, series: Series, crew: Crew) -> None:
        errors = crew.ask("weight_error", path=str(self._reference))
        # Not `max`, which can pass over a NaN.
        if bad := [error for error in errors if not error <= TOLERANCE]:
            self._wrong(
                series, f"missed the weights of one process by {bad[0]:.1%} of their change"
            )
        else:
            series.weight_error = max(errors)

    def _soak(self, series: Series, crew: Crew) -> None:
        crew.ask("switch_to_tiny_model")
        parts = [len(range(i, self._plan.soak, _SOAK_PARTS)) for i in range(_SOAK_PARTS)]
        # One part more at the start, in which caches and pools reach their size.
        for steps in [parts[0], *parts]:
            series.soak.append(statistics.fmean(crew.ask("memory_after", steps=steps)))

    def _wrong(self, series: Series, reason: str) -> None:
        series.wrong = True
        self.results.notes.append(f"{series.label} {reason}.")

    @contextlib.contextmanager
    def _noting_failure(self, series: Series) -> Iterator[None]:
        try:
            yield
        except CrewError as error:
            series.failed = True
            self.results.notes.append(f"{series.label} failed: {error}")
            self._crews.pop(series).close()
