"""A worker's failure, and the rule that tells the first cause from its consequences."""

import dataclasses
import math
import pickle
import signal
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from commlib.rendezvous.exit_report import ExitReport
from commlib.runtime import records
from commlib.runtime.events import WorkerExited
from commlib.runtime.signals import signal_name

if TYPE_CHECKING:
    from commlib.runtime.calls import Raised

SETTLE_SECONDS = 2.0
"""After a failure: a second for the others to raise PeerLostError, and one to act on it."""

# A killed worker sends no exit report, and its peers' reports may overtake the news of its death.
_SECONDS_TO_NOTICE = 0.1


@dataclass(frozen=True)
class WorkerFailure:
    worker: int
    rank: int
    """The last that the worker had, or else its id."""
    status: int
    """As a shell reports it: 128 plus the number of a signal."""
    description: str
    time: float = field(default_factory=time.monotonic)
    """When the worker began to end, by the driver's monotonic clock."""
    exception: str | None = None
    collective: bool = False
    """Whether it followed a failed call, which another rank may have caused."""
    lost: Sequence[int] = ()
    """The ranks whose failure it followed."""
    may_be_mismatch: bool = False
    host_lost: bool = False
    decisive: bool = True
    """Whether it fails a job whose other workers finish."""
    reply: bytes = field(default=b"", repr=False)
    """The pickled outcome of the job's function."""

    @classmethod
    def raised(cls, rank: int, name: str, raised: "Raised") -> "WorkerFailure":
        """Describe an exception in a process that lives on, such as a Ray actor."""
        failure = cls(rank, rank, 1, f"{name} raised {raised.report.exception}")
        return _with_report(dataclasses.replace(failure, reply=pickle.dumps(raised)), raised.report)

    @classmethod
    def of_exit(
        cls,
        exit: WorkerExited,
        exited_at: float,
        rank: int,
        name: str,
        report: ExitReport | None,
        stopped_at: float = math.inf,
    ) -> "WorkerFailure | None":
        """Describe a worker's exit, unless it succeeded or only obeyed the driver's signal."""
        if exit.code == 0:
            return None
        by_itself = exit.code > 0 and not exit.lost
        failure = cls(
            exit.worker,
            rank,
            exit.code if exit.code > 0 else 128 - exit.code,
            f"{name} was lost: {exit.lost}" if exit.lost else f"{name} {describe_exit(exit.code)}",
            exited_at - _SECONDS_TO_NOTICE,
            exception=exit.printed if by_itself else None,
            may_be_mismatch=by_itself,  # A program in C sends no report.
            host_lost=bool(exit.lost),
            reply=exit.reply,
        )
        if report is not None:
            failure = dataclasses.replace(_with_report(failure, report), time=report.time)
        # A worker that catches the error of a failed call, and then exits, is no cause either.
        has_exception = report is not None and report.exception is not None
        lost = records.lost_members(exit.record) if exit.record and not has_exception else None
        if lost is not None:
            failure = dataclasses.replace(failure, collective=True, lost=lost or failure.lost)
        if exited_at >= stopped_at:
            if failure.exception is None or failure.time >= stopped_at - _SECONDS_TO_NOTICE:
                return None
            description = f"{name} was stopped while it was exiting"
            failure = dataclasses.replace(failure, status=1, description=description)
        after = "" if failure.exception is None else f" after {failure.exception}"
        return dataclasses.replace(failure, description=failure.description + after)


def root_cause_first(
    failures: Iterable[WorkerFailure], running: Mapping[int, str] | None = None
) -> list[WorkerFailure]:
    """Sort failures: a worker's own errors, then failed calls, then lost peers, each by time.

    `running` has the names of the ranks that have not ended. If the first failure names one of
    those as lost, as it would a frozen one, that rank is put before it.
    """
    ordered = sorted(failures, key=lambda each: (bool(each.lost), each.collective, each.time))
    if not (ordered and running):
        return ordered
    witness = ordered[0]
    suspects = (running.keys() & witness.lost) - {failure.rank for failure in ordered}
    if not suspects:
        return ordered
    rank = min(suspects)
    description = f"{running[rank]} was still running when rank {witness.rank} lost it"
    if witness.exception is not None:
        description += f": {witness.exception.splitlines()[0]}"
    return [WorkerFailure(rank, rank, witness.status, description, witness.time), *ordered]


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL (perhaps because memory ran out)"
    if code < 0:
        return f"was killed by {signal_name(-code)}"
    if code - 128 in signal.valid_signals() and code - 128 < signal.SIGRTMIN:
        return f"exited with status {code} (a shell's report of {signal_name(code - 128)})"
    return f"exited with status {code}"


def _with_report(failure: WorkerFailure, report: ExitReport) -> WorkerFailure:
    return dataclasses.replace(
        failure,
        exception=report.exception,
        collective=report.collective,
        lost=report.lost,
        may_be_mismatch=report.mismatch,
    )
