"""What came of a call on workers that a cluster manager started, and whose failure came first."""

import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from commlib._util.deadline import Deadline
from commlib.rendezvous.exit_report import ExitReport
from commlib.runtime.function import RankError
from commlib.runtime.worker import Raised, Returned

SECONDS_TO_REPORT = 5.0
"""How long after a failure the other workers have to say what became of them."""


class Setback(NamedTuple):
    """A worker raised, or died."""

    fate: str
    """What follows the worker's name in a sentence."""
    raised: Raised | None = None
    collective: bool = False
    """Whether it came from a CommError, which another rank may have caused."""
    lost: tuple[int, ...] = ()
    """The ranks whose loss it came from."""

    @classmethod
    def of(cls, error: BaseException) -> "Setback":
        said = ExitReport.of(0, error)
        return cls(f"raised {said.exception}", Raised.of(error), said.collective, tuple(said.lost))


def attempt(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Returned | Setback:
    """On a worker: call `fn`. `sys.exit` counts as a failure, since the process is not ours."""
    try:
        return Returned(fn(*args, **kwargs))
    except BaseException as error:
        return Setback.of(error)


class Inquiry:
    """Hears from each of `workers`, which maps ranks to names, and finds the cause of a failure."""

    def __init__(self, workers: Mapping[int, str]) -> None:
        self.unheard = set(workers)
        self._workers = workers
        self._setbacks: dict[int, Setback] = {}
        self._deadline: Deadline | None = None

    def hear(self, rank: int, setback: Setback | None) -> None:
        """None means that the worker succeeded. Only its first word counts."""
        if rank in self.unheard:
            self.unheard.remove(rank)
            if setback is not None:
                self._setbacks[rank] = setback
                self._deadline = self._deadline or Deadline(SECONDS_TO_REPORT)

    @property
    def over(self) -> bool:
        """Tell whether all have been heard, or a failure has left them time enough."""
        return not self.unheard or (self._deadline is not None and self._deadline.expired)

    def verdict(self, *, final: bool = False) -> RankError | None:
        """Return the first failure, unless a worker that is yet to be heard may have caused it."""
        if not self._setbacks:
            return None
        # Errors of a rank's own come first, then collective ones, then losses; each as heard.
        rank, first = min(self._setbacks.items(), key=lambda x: (bool(x[1].lost), x[1].collective))
        if first.collective and not (final or self.over):
            return None
        message = f"{self._workers[rank]} {first.fate}"
        if silent := self.unheard.intersection(first.lost):
            frozen = min(silent)
            headline = f"{self._workers[frozen]} was still running when rank {rank} lost it"
            return RankError(f"{headline}\n\n{message}", frozen)
        if first.raised is None:
            return RankError(message, rank)
        text = first.raised.traceback
        error = RankError(f"{message}\n\n{text.rstrip()}", rank, 1, text)
        with suppress(Exception):  # It may not load here.
            error.__cause__ = pickle.loads(first.raised.exception)
        return error
