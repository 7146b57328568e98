"""A workers for each setting of each candidate, started when it is first needed."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Self

from commlib.bench.candidates import Candidate, Setting
from commlib.bench.plan import Plan
from commlib.bench.processes import UnavailableError
from commlib.bench.worker.protocol import START_TIMEOUT
from commlib.bench.workers import LaunchedWorkers, Workers, WorkersError

Start = Callable[[Plan, Candidate, Setting], Workers]


class Instance:
    """One setting of one candidate."""

    def __init__(self, harness: "Harness", candidate: Candidate, setting: Setting) -> None:
        self.candidate, self.setting, self.label = candidate, setting, candidate.label(setting)
        #: What each rank said when it started, in the order of the ranks.
        self.ranks: list[dict[str, Any]] = []
        self._harness = harness
        self._workers: Workers | None = None
        self._cannot_start: str | None = None

    def ask(self, method: str, **arguments: Any) -> list[Any]:
        """Ask every rank. After a `WorkersError`, the next request gets new ranks."""
        workers = self._started()
        try:
            return workers.ask(method, self._harness.plan.timeout, **arguments)
        except (WorkersError, KeyboardInterrupt):
            self.close(failed=True)
            raise
        finally:
            workers.pause()

    def close(self, *, failed: bool = False) -> None:
        workers, self._workers = self._workers, None
        if workers:
            self._harness.ucx_usage[self.candidate.name] |= workers.close(failed=failed)

    def _started(self) -> Workers:
        if self._cannot_start:
            raise WorkersError(self._cannot_start)
        if self._workers:
            return self._workers
        plan = self._harness.plan
        try:
            self._workers = self._harness.start(plan, self.candidate, self.setting)
            self.ranks = sorted(self._workers.ask("hello", START_TIMEOUT), key=lambda r: r["rank"])
            if (size := self.ranks[0]["size"]) != plan.ranks:
                raise WorkersError(
                    f"it has {size} ranks, not {plan.ranks}: the launcher is another library's"
                )
        except (WorkersError, UnavailableError) as error:
            self._cannot_start = str(error)
            self.close(failed=True)
            raise WorkersError(self._cannot_start) from None
        return self._workers


class Harness:
    def __init__(
        self,
        plan: Plan,
        candidates: list[Candidate],
        missing: list[str] | None = None,
        start: Start = LaunchedWorkers,
    ) -> None:
        self.plan, self.candidates, self.start = plan, candidates, start
        #: Names each peer that was asked for and is not among the candidates.
        self.missing = missing or []
        #: By candidate, once closed: the version of UCX, and the lanes that it chose.
        self.ucx_usage: defaultdict[str, set[str]] = defaultdict(set)
        #: Whether this process presents the results. Under a launcher only rank 0 does.
        self.reports = True
        self._instances = [Instance(self, c, setting) for c in candidates for setting in c.settings]

    def instances(self, benchmark: str) -> Iterator[Instance]:
        return (
            instance for instance in self._instances if instance.setting.only in (None, benchmark)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Last to first, and on even if one is interrupted.
        with contextlib.ExitStack() as stack:
            for instance in self._instances:
                stack.callback(instance.close, failed=kind is not None)
