"""When the workers of an elastic job meet, and who belongs to it after a loss."""

import math

from commlib.rendezvous.elastic_protocol import Generation, Shrank
from commlib.runtime.elastic.limits import Limits
from commlib.runtime.elastic.roster import Entry, Stage, WorkerTable
from commlib.runtime.elastic.verdict import Loss

# Workers that were started together should cost one reset, and not one each.
_SECONDS_TO_GATHER = 5.0


class Generations:
    """Only bookkeeping: it sends nothing, and is told the time."""

    def __init__(self, roster: WorkerTable, limits: Limits) -> None:
        self.seat = Generation(0, [], 0, 0, None)
        self.begun = False
        self.resets = 0
        self.finishers: list[Entry] = []
        """Members that have exited with 0, and that the others have not gone on without."""
        self.losses: list[Loss] = []
        """Members that have failed, and that the others have not gone on without."""
        self._roster = roster
        self._limits = limits
        self._confirmed = False
        self._shrinks = 0

    @property
    def needed(self) -> int:
        # Once a member has finished, any other is at most a commit from the end.
        return 1 if self.finishers else self._limits.minimum

    @property
    def exhausted(self) -> bool:
        """Whether one more reset would be too many."""
        limit = self._limits.reset_limit
        return self.begun and limit is not None and self.resets >= limit and not self.finishers

    def waiting_since(self) -> float:
        """Return when training came to a stand, or infinity while it runs."""
        waiting = [e for e in self._roster.at(Stage.WAITING) if e.member or not self.begun]
        return min((entry.since for entry in waiting), default=math.inf)

    def awaited(self) -> list[Entry]:
        """Return those who keep others waiting, though they could come."""
        roster, stands = self._roster, self.waiting_since() < math.inf
        return roster.at(Stage.SEATED, Stage.RUNNING) if stands else roster.at(Stage.SEATED)

    def change_is_due(self, now: float) -> bool:
        roster = self._roster
        return not self.finishers and (
            any(e.stage is Stage.WAITING or not roster.wanted(e) for e in roster.members())
            or (bool(roster.newcomers(Stage.WAITING)) and self._gathered(now))
        )

    def ready(self) -> list[Entry]:
        """Return the workers that wait, and that count towards the minimum."""
        waiting = self._roster.at(Stage.WAITING)
        return [entry for entry in waiting if self.finishers or self._roster.wanted(entry)]

    def convene(self, now: float) -> Generation | None:
        """Generation the next generation, if it is complete."""
        roster = self._roster
        members, newcomers = roster.members(), roster.newcomers(Stage.WAITING)
        busy = roster.at(Stage.SEATED, Stage.RUNNING)
        if busy or len(self.ready()) < self.needed or (self.begun and not members):
            return None
        if len(members) < self.needed and not self._gathered(now):
            return None
        # A member whose host was removed stays only to hand the state on, and may be one too many.
        room = self._limits.maximum - len(members)
        seated = members + newcomers[: max(1, int(min(room, len(newcomers))))]
        for entry in seated:
            entry.enter(Stage.SEATED, now)
        left = self._limits.reset_limit
        self.seat = Generation(
            number=self.seat.number + 1,
            workers=[entry.worker.id for entry in seated],
            survivors=len(members),
            min_size=self._limits.minimum,
            resets_left=None if left is None else left - self.resets - self.begun,
        )
        self._confirmed, self._shrinks = False, 0
        return self.seat

    def join(self, entry: Entry, now: float) -> bool:
        """Note that a worker has its communicator. Return whether it is its generation's first."""
        first, self._confirmed = not self._confirmed, True
        if first:
            self.resets += self.begun
            self.begun = True
            self._make_good(self.seat.workers)
        if entry.stage is Stage.SEATED:
            entry.enter(Stage.RUNNING, now)
            entry.member, entry.generation = True, self.seat.number
        return first

    def shrink(self, news: Shrank, now: float) -> list[Entry] | None:
        """Return the members that the survivors have dropped, or None if this is no news."""
        if news.generation != self.seat.number or news.shrinks <= self._shrinks:
            return None
        self._shrinks = news.shrinks
        survivors = [w for rank, w in enumerate(self.seat.workers) if rank in news.ranks]
        with_veterans = min(news.ranks, default=0) < self.seat.survivors
        dropped = []
        for entry in self._roster.active():
            if entry.worker.id in survivors:
                self.join(entry, now)
            elif entry.worker.id not in self.seat.workers:
                continue
            elif entry.generation == self.seat.number:
                dropped.append(entry)
            elif with_veterans:
                entry.member = False  # Its init failed, and it will come again as a newcomer.
        if news.going_on:
            self.resets += 1
            self._make_good(survivors, dropped)
        return dropped

    def _make_good(self, workers: list[int], dropped: list[Entry] | None = None) -> None:
        """Training goes on with `workers`, so what has become of others no longer decides it."""
        self.finishers = [entry for entry in self.finishers if entry.worker.id in workers]
        self.losses = [loss for loss in self.losses if loss.worker in workers]
        for entry in self._roster.entries.values():
            if entry.worker.id in workers:
                entry.rank = workers.index(entry.worker.id)
            elif not entry.active or entry in (dropped or ()):
                entry.member = False

    def _gathered(self, now: float) -> bool:
        patience = _SECONDS_TO_GATHER if self.begun else self._limits.start_timeout
        first = min((e.since for e in self._roster.newcomers(Stage.WAITING)), default=now)
        return not self._roster.at(Stage.STARTING) or now - first >= patience
