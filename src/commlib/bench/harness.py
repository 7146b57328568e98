"""The harness, which keeps the workers of every setting alive, and the workloads that use it."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

from commlib.bench.candidates import Candidate, Setting, UnavailableError
from commlib.bench.plan import Plan
from commlib.bench.progress import Progress
from commlib.bench.report import Report
from commlib.bench.workers import LaunchedWorkers, Workers, WorkersError

_R = TypeVar("_R")


class Instance:
    """One setting of one candidate. Its workers start at the first call."""

    def __init__(self, harness: "Harness", candidate: Candidate, setting: Setting) -> None:
        self.candidate, self.setting = candidate, setting
        self.label = candidate.label(setting.name)
        #: The seconds that a call may take.
        self.timeout = harness.plan.timeout
        #: What each rank's `hello` returned, in the order of the ranks.
        self.ranks: list[dict[str, Any]] = []
        self._harness = harness
        self._workers: Workers | None = None
        self._cannot_start: str | None = None

    def start(self) -> Workers:
        """Start the workers unless they run. Those that once failed to are not tried again."""
        if self._cannot_start:
            raise WorkersError(self._cannot_start)
        if self._workers:
            return self._workers
        plan = self._harness.plan
        plan = dataclasses.replace(plan, ranks=self.candidate.ranks or plan.ranks)
        try:
            self._workers = self._harness.start_workers(plan, self.candidate, self.setting)
            ranks = self._workers.call("hello", plan.start_timeout)
            self.ranks = sorted(ranks, key=lambda each: each["rank"])
            if (size := self.ranks[0]["size"]) != plan.ranks:
                raise WorkersError(
                    f"it has {size} ranks, not {plan.ranks}: the launcher is another library's"
                )
        except (WorkersError, UnavailableError) as error:
            self._cannot_start = str(error)
            self.close(failed=True)
            raise WorkersError(self._cannot_start) from None
        return self._workers

    def call(self, method: str, extra: float = 0, /, **arguments: Any) -> list[Any]:
        """Call every rank, with `extra` seconds more than the timeout.

        After a `WorkersError`, the next call starts new workers.
        """
        workers = self.start()
        try:
            return workers.call(method, self.timeout + extra, **arguments)
        except (WorkersError, KeyboardInterrupt):
            self.close(failed=True)
            raise
        finally:
            workers.pause()

    def close(self, *, failed: bool = False) -> None:
        workers, self._workers = self._workers, None
        if workers:
            self._harness.ucx_usage[self.candidate.name] |= workers.close(failed=failed)


class Harness:
    """A context manager, at whose end no worker is left."""

    def __init__(
        self,
        plan: Plan,
        candidates: Sequence[Candidate],
        missing: Sequence[str] = (),
        start_workers: Callable[[Plan, Candidate, Setting], Workers] = LaunchedWorkers,
        reports: bool = True,
    ) -> None:
        self.plan, self.candidates, self.start_workers = plan, candidates, start_workers
        #: A line for each peer that was asked for and is not among the candidates.
        self.missing = missing
        #: Whether this process presents the results. Under a launcher only rank 0 does.
        self.reports = reports
        #: By candidate, once closed: the version of UCX, and the lanes that it chose.
        self.ucx_usage: defaultdict[str, set[str]] = defaultdict(set)
        self._instances: dict[tuple[str, str, str], Instance] = {}

    def instance(self, candidate: Candidate, setting: Setting | None = None) -> Instance:
        """Return the one instance of a setting, by default of the candidate's first."""
        setting = setting or candidate.settings[0]
        key = candidate.name, candidate.python, setting.name
        return self._instances.setdefault(key, Instance(self, candidate, setting))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Last to first, and all of them even if one is interrupted.
        with contextlib.ExitStack() as stack:
            for instance in self._instances.values():
                stack.callback(instance.close, failed=kind is not None)


@dataclasses.dataclass(frozen=True)
class Workload(ABC, Generic[_R]):
    """Something to measure. A subclass's fields are its options."""

    #: Whether it uses the ranks of a launcher that has started it, and starts none of its own.
    runs_in_job: ClassVar[bool] = True

    def check(self, plan: Plan) -> None:
        """Raise `ValueError` or `UnavailableError` if it cannot run."""

    @abstractmethod
    def candidates(self, plan: Plan) -> list[Candidate]:
        """Return commlib's candidates. The harness has these first, and then the peers."""

    @abstractmethod
    def measure(self, harness: Harness, progress: Progress) -> _R:
        """Take the measurements. `progress` must be called only between them."""

    @abstractmethod
    def report(self, results: _R) -> Report:
        """Present what `measure` returned. The workers have ended by now."""

    def describe(self, plan: Plan, *unused: str) -> dict[str, Any]:
        """Return the plan and the options, for the JSON."""
        fields = dataclasses.asdict(plan) | dataclasses.asdict(self)
        # The ssh command may name private files, and figures get passed around.
        hidden = {"ssh", "start_timeout", *unused}
        return {name: value for name, value in fields.items() if name not in hidden}
