"""Following a fixed job from its ranks' start to their replies, or to the first failure."""

from collections.abc import Callable
from typing import Any

from commlib._util.deadline import Deadline
from commlib.launch import RankError
from commlib.runtime.venue import Venue
from commlib.spark.desk import Desk, Gone, Task, failure
from commlib.spark.messages import Ended, Noted, Reply, Report

_SECONDS_TO_EXPLAIN = 2.0


class Watch:
    """It fills `ranks` with the rank of each task's number."""

    def __init__(
        self,
        desk: Desk,
        venue: Venue,
        tasks: dict[int, Task],
        ranks: dict[int, int],
        on_report: Callable[[Any], None] | None,
    ) -> None:
        self._desk, self._venue, self._tasks = desk, venue, tasks
        self._ranks, self._on_report = ranks, on_report
        self._replies: dict[int, bytes] = {}
        self._ends: dict[int, Ended | Gone] = {}

    def replies(self, exit_timeout: float) -> dict[int, bytes]:
        """Return each task's reply, or raise the first failure."""
        while len(self._replies) < len(self._tasks):
            self._step()
            # The venue finds out who was first, but knows nothing of a rank that never sat down.
            unanswered = [number for number in self._ends if number not in self._replies]
            is_over = bool(unanswered) and (not self._ranks or len(self._ends) == len(self._tasks))
            try:
                self._venue.check(final=is_over)
            except RankError as error:
                raise self._explained(error) from error.__cause__
            if is_over:
                raise self._failure(unanswered[0])
        deadline = Deadline(exit_timeout)
        while len(self._ends) < len(self._tasks) and not deadline.expired:
            self._step()
        return self._replies

    def _step(self) -> None:
        sender, message = self._desk.next() or (None, None)
        self._ranks.update(self._venue.ranks)
        if sender is None or self._tasks.get(sender.number) is not sender:
            return
        if isinstance(message, Reply):
            self._replies[sender.number] = message.data
        elif isinstance(message, Report):
            assert self._on_report is not None
            self._on_report(message.value)
            self._desk.send(sender, Noted())
        elif isinstance(message, Ended | Gone):
            self._ends.setdefault(sender.number, message)

    def _explained(self, error: RankError) -> RankError:
        """Say how a rank died, which its task knows and the venue does not."""
        name = self._venue.workers[error.rank]
        if str(error) != f"{name} died":
            return error
        (number,) = (number for number, rank in self._venue.ranks.items() if rank == error.rank)
        deadline = Deadline(_SECONDS_TO_EXPLAIN)
        while number not in self._ends and not deadline.expired:
            self._step()
        return self._failure(number) if number in self._ends else error

    def _failure(self, number: int) -> RankError:
        return failure(self._tasks[number], self._ranks.get(number, number), self._ends[number])
