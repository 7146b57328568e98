"""Which workers form the next communicator, and which exits decide how the job ends."""

import math

from commlib.rendezvous.elastic_protocol import Generation, Shrank
from commlib.runtime.job import Job
from commlib.runtime.workers import State, Worker, WorkerTable

# Workers that were started together should cost one reset, and not one each.
_SECONDS_TO_GATHER = 5.0


class Generations:
    """Only bookkeeping: it sends nothing, and is told the time."""

    def __init__(self, job: Job, table: WorkerTable) -> None:
        self.current = Generation(0, [], 0, 0, None)
        self.begun = False
        """Whether any generation has formed. None does in a fixed job."""
        self.resets = 0
        self.finished: list[Worker] = []
        """Workers that have exited with 0, and that the others have not gone on without."""
        self.failed: list[Worker] = []
        """Workers that have failed, and that the others have not gone on without."""
        self._table = table
        self._scaling = job.bounds
        self._start_timeout = job.start_timeout
        self._confirmed = False
        self._last_shrink: Shrank | None = None
        self._dropped_early: set[int] = set()  # the workers that a shrink dropped before any began

    @property
    def needed(self) -> int:
        # Once a member has finished, any other is at most a commit from the end.
        return 1 if self.finished else self._scaling.minimum

    @property
    def exhausted(self) -> bool:
        """Whether one more reset would be too many."""
        limit = self._scaling.reset_limit
        return self.begun and limit is not None and self.resets >= limit and not self.finished

    @property
    def state_is_lost(self) -> bool:
        """Whether training has begun, and no worker is left that has its state."""
        # Each worker of the first generation has it, though a peer's death may be heard of first.
        may_yet_join = not self.current.survivors and self._table.in_state(State.JOINING)
        return self.begun and not self._table.members() and not may_yet_join

    def counts(self, worker: Worker) -> bool:
        """Tell whether the job depends on this worker, as it does on all until it has begun."""
        return worker.is_member or not (self.begun or worker.id in self._dropped_early)

    def waiting_since(self) -> float:
        """Return when training stopped to wait for a generation, or infinity while it runs."""
        waiting = filter(self.counts, self._table.in_state(State.WAITING))
        return min((worker.since for worker in waiting), default=math.inf)

    def awaited(self) -> list[Worker]:
        """Return the workers that keep others waiting, though they could come."""
        if self.waiting_since() < math.inf:
            return self._table.in_state(State.JOINING, State.RUNNING)
        return self._table.in_state(State.JOINING)

    def change_is_due(self, now: float) -> bool:
        table = self._table
        return not self.finished and (
            any(w.state is State.WAITING or not table.wanted(w) for w in table.members())
            or (bool(table.newcomers(State.WAITING)) and self._gathered(now))
        )

    def ready(self) -> list[Worker]:
        """Return the workers that wait, and that count towards the minimum."""
        waiting = self._table.in_state(State.WAITING)
        return [worker for worker in waiting if self.finished or self._table.wanted(worker)]

    def form_next(self, now: float) -> Generation | None:
        """Return the next generation, if it is complete."""
        table = self._table
        members, newcomers = table.members(), table.newcomers(State.WAITING)
        busy = table.in_state(State.JOINING, State.RUNNING)
        if busy or len(self.ready()) < self.needed or (self.begun and not members):
            return None
        if len(members) < self.needed and not self._gathered(now):
            return None
        # A member whose host was removed stays only to hand the state on, and may be one too many.
        room = self._scaling.maximum - len(members)
        chosen = members + newcomers[: max(1, int(min(room, len(newcomers))))]
        for worker in chosen:
            worker.enter(State.JOINING, now)
        limit = self._scaling.reset_limit
        self.current = Generation(
            number=self.current.number + 1,
            workers=[worker.id for worker in chosen],
            survivors=len(members),
            min_size=self._scaling.minimum,
            resets_left=None if limit is None else limit - self.resets - self.begun,
        )
        self._confirmed, self._last_shrink = False, None
        return self.current

    def join(self, worker: Worker, now: float) -> bool:
        """Note that a worker has its communicator. Return whether it is its generation's first."""
        first, self._confirmed = not self._confirmed, True
        if first:
            self.resets += self.begun
            self.begun = True
            self._continue_with(self.current.workers)
        if worker.state is State.JOINING:
            worker.enter(State.RUNNING, now)
            worker.is_member, worker.generation = True, self.current.number
        return first

    def shrink(self, report: Shrank, now: float) -> list[Worker] | None:
        """Return the members that the survivors have dropped, or None if the report is old."""
        current, shrinks = self.current, self._last_shrink.shrinks if self._last_shrink else 0
        if report.generation != current.number or report.shrinks <= shrinks:
            return None
        self._last_shrink = report
        if not report.generation:
            return self._shrink_first_workers(report.ranks)
        survivors = [each for rank, each in enumerate(current.workers) if rank in report.ranks]
        has_state = min(report.ranks, default=0) < current.survivors
        dropped = []
        for worker in self._table.active():
            if worker.id in survivors:
                self.join(worker, now)
            elif worker.id not in current.workers:
                continue
            elif worker.generation == current.number:
                dropped.append(worker)
            elif has_state:
                worker.is_member = False  # Its init failed, and it will come again as a newcomer.
        if report.going_on:
            self.resets += 1
            self._continue_with(survivors, dropped)
        return dropped

    def drop_if_late(self, worker: Worker) -> bool:
        """After `join`: apply a shrink that was heard first, and tell whether it drops `worker`."""
        report = self._last_shrink
        if report is None or self.current.workers.index(worker.id) in report.ranks:
            return False
        worker.is_member = not report.going_on
        return True

    def _shrink_first_workers(self, ranks: list[int]) -> list[Worker]:
        """They have met through their variables, as torch.distributed does, and not in `init`."""
        started = [worker for worker in self._table if worker.was_started]
        survivors = [worker.id for worker in started if int(worker.spec.env["RANK"]) in ranks]
        self._dropped_early.update(worker.id for worker in started if worker.id not in survivors)
        self.resets += 1
        self._continue_with(survivors)
        return [worker for worker in self._table.active() if worker.id in self._dropped_early]

    def _continue_with(self, ids: list[int], dropped: list[Worker] | None = None) -> None:
        """Training goes on with these workers, so the exits of others no longer decide it."""
        self.finished = [worker for worker in self.finished if worker.id in ids]
        self.failed = [worker for worker in self.failed if worker.id in ids]
        for worker in self._table:
            if worker.id in ids:
                worker.rank = ids.index(worker.id)
            elif not worker.active or worker in (dropped or ()):
                worker.is_member = False

    def _gathered(self, now: float) -> bool:
        seconds = _SECONDS_TO_GATHER if self.begun else self._start_timeout
        first = min((w.since for w in self._table.newcomers(State.WAITING)), default=now)
        return not self._table.in_state(State.PENDING, State.STARTED) or now - first >= seconds
