"""Warnings that name the tensors that wait, and the ranks that they wait for."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from commlib._util import log
from commlib._util.text import name_ranks
from commlib.communicator import Communicator
from commlib.training.operation import Operation
from commlib.training.tensor_table import JOIN, TensorTable

_SHOWN = 5
# The other ranks get a tenth of `stall_warning` to say where they are, within these bounds.
_ANSWER_SECONDS = 0.2, 2.0


class Monitored(Protocol):
    comm: Communicator
    tensor_table: TensorTable
    rounds: int

    def unfinished(self) -> list[Operation[Any]]: ...


def list_keys(keys: Sequence[str]) -> str:
    more = f" and {len(keys) - _SHOWN} more" if len(keys) > _SHOWN else ""
    return ", ".join(keys[:_SHOWN]) + more


class StallMonitor:
    """Warns of stalls from its own thread, since the thread that runs the round is blocked.

    It warns of an operation again when the missing ranks change, so the last warning is up to date.
    """

    def __init__(
        self,
        rank: int,
        seconds: float,
        sets: Callable[[], Iterable[tuple[Sequence[int], Monitored]]],
    ) -> None:
        self._log, self._seconds, self._sets = log.for_rank(rank), seconds, sets
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="commlib-stalls", daemon=True)
        if math.isfinite(seconds):
            self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(5)

    def _watch(self) -> None:
        while not self._stopped.wait(min(self._seconds / 4, 5)):
            for members, negotiator in self._sets():
                self._report(members, negotiator)

    def _report(self, members: Sequence[int], negotiator: Monitored) -> None:
        due = time.monotonic() - self._seconds
        late = [
            operation
            for operation in negotiator.unfinished()
            if operation.submitted < due and operation.signature.key != JOIN
        ]
        if not late:
            return
        absent = self._absent_ranks(negotiator)
        unfinished = set(negotiator.unfinished())
        groups: dict[tuple[int, ...], list[str]] = {}
        for operation in late:
            key = operation.signature.key
            ranks = negotiator.tensor_table.missing(key)
            if absent:
                # The table lacks what the other ranks have announced in the blocked round.
                ranks = [rank for rank in ranks if rank in absent] or absent
            # If this rank is among them, the operation is not announced yet, or is running.
            is_new = ranks and negotiator.comm.rank not in ranks and ranks not in operation.warned
            if is_new and operation in unfinished:
                operation.warned += (ranks,)
                groups.setdefault(tuple(members[rank] for rank in ranks), []).append(key)
        for missing, keys in groups.items():
            self._log.warning(
                "still waiting for %s to submit %s after %g s",
                name_ranks(missing),
                list_keys(keys),
                self._seconds,
            )

    def _absent_ranks(self, negotiator: Monitored) -> list[int]:
        """Return the ranks that the current round is blocked on, or none if rounds complete."""
        rounds = negotiator.rounds
        negotiator.comm._absent()
        least, most = _ANSWER_SECONDS
        self._stopped.wait(min(max(self._seconds / 10, least), most))
        absent: list[int] = negotiator.comm._absent()
        # If a round has ended meanwhile, the ranks have had no time to answer for the next.
        return absent if negotiator.rounds == rounds else []
