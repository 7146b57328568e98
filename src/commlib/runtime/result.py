"""How a job ended, as an exit status and in words."""

import enum
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from commlib._util.text import name_ranks
from commlib.runtime.failures import WorkerFailure
from commlib.runtime.lost_output import LOST_OUTPUT_STATUS
from commlib.runtime.signals import signal_name

_HOSTS_SHOWN = 20


class Cause(enum.Enum):
    """Why a job ended."""

    FINISHED = enum.auto()
    FAILURE = enum.auto()
    START_FAILED = enum.auto()
    START_TIMEOUT = enum.auto()
    TOO_FEW = enum.auto()
    RESET_LIMIT = enum.auto()
    SIGNAL = enum.auto()
    CANCELLED = enum.auto()
    TIMEOUT = enum.auto()
    CLOSED_OUTPUT = enum.auto()


_FAILED = (Cause.FAILURE, Cause.START_FAILED, Cause.START_TIMEOUT)
_STATUSES = {
    Cause.CANCELLED: 128 + signal.SIGTERM,
    Cause.TIMEOUT: 124,  # As coreutils' timeout has it.
    Cause.CLOSED_OUTPUT: 128 + signal.SIGPIPE,
}


@dataclass(frozen=True, kw_only=True)
class JobResult:
    cause: Cause
    reason: str
    """A sentence on the cause, where the failures do not say it all."""
    failures: Sequence[WorkerFailure]
    """Those that ended the job, the first cause first. At a limit, only the latest failure."""
    stopped: Mapping[int, str]
    """The ranks that the driver had to stop, each with its machine if the job has several."""
    signal: int | None
    """The signal that told the driver to stop, if one did."""
    notes: Sequence[str]
    """Lost hosts, and where the ranks' calls diverged."""
    lost_output: str | None
    replies: list[bytes] = field(repr=False)
    """The pickled outcome of the job's function on each rank that finished."""

    @property
    def status(self) -> int:
        if self.cause in _FAILED and self.failures:
            return self.failures[0].status
        if self.cause is Cause.SIGNAL and self.signal is not None:
            return 128 + self.signal
        if self.cause is Cause.FINISHED:
            return LOST_OUTPUT_STATUS if self.lost_output else 0
        return _STATUSES.get(self.cause, 1)

    def summary(self) -> list[str]:
        """Return the launcher's last lines, which end with the cause. A plain success has none."""
        lost = [self.lost_output] if self.lost_output else []
        if self.cause is Cause.FINISHED:
            return [*self.notes, *self.explanation(), *lost]
        return [*self.notes, *lost, *self.explanation()]

    def explanation(self) -> list[str]:
        reason = [self.reason] if self.reason else []
        if self.cause in (Cause.START_FAILED, Cause.START_TIMEOUT):
            lines = list(dict.fromkeys(failure.description for failure in self.failures))
            if (more := len(lines) - _HOSTS_SHOWN) > 1:
                return [*lines[:_HOSTS_SHOWN], f"and {more} more hosts did not start"]
            return lines
        if self.cause is Cause.TIMEOUT:
            return [
                "timed out" + (f", and stopped {name_ranks(self.stopped)}" * bool(self.stopped))
            ]
        if self.cause is Cause.SIGNAL and self.signal is not None:
            return [f"stopped by {signal_name(self.signal)}"]
        if not self.failures:
            return reason
        headline, *details = self.failures[0].description.splitlines()
        if self.cause is not Cause.FAILURE:
            return [f"latest failure: {headline}", *reason]
        first = [f"first failure: {headline}", *(f"  {line}" for line in details)]
        return [*reason, *self._consequences(), *first]

    def _consequences(self) -> list[str]:
        lines, later = [], self.failures[1:]
        if lost := [failure.rank for failure in later if failure.host_lost]:
            lines.append(f"also lost {name_ranks(lost)}")
        if failed := [failure.rank for failure in later if not failure.host_lost]:
            lines.append(f"{name_ranks(failed)} failed later")
        if stopped := self.stopped.keys() - {failure.rank for failure in self.failures}:
            # Ranks that the others waited for in vain are named only here, and so is their host.
            machines = {self.stopped[rank] for rank in stopped}
            where = f" on {machine}" if len(machines) == 1 and (machine := min(machines)) else ""
            lines.append(f"stopped {name_ranks(stopped)}{where}")
        return lines
