"""Telling the first failure of a job from those that it caused."""

import signal
from collections.abc import Iterable
from typing import NamedTuple

from commlib.rendezvous.exit_report import ExitReport
from commlib.runtime.events import Exit
from commlib.runtime.signals import signal_name

# A killed rank says no exit_report, and its peers may say theirs before the launcher has woken.
_SECONDS_TO_NOTICE = 0.1


class WorkerFailure(NamedTuple):
    rank: int
    status: int
    """As a shell reports it: 128 plus the number of a signal."""
    description: str
    precedence: tuple[bool, bool, float]
    """Errors of a rank's own come first, then collective ones, then losses; each by time."""
    with_host: bool = False
    """Whether the rank was lost with its whole host."""


def failure_of(
    exit: Exit,
    host: str,
    exit_report: ExitReport | None,
    printed: str | None,
    stopped_at: float,
    name: str | None = None,
) -> WorkerFailure | None:
    """Describe a rank's end, unless it succeeded or only obeyed the launcher's signal.

    `printed` is the exception seen on its stderr, which stands in for a missing exit_report.
    """
    if exit.code == 0:
        return None
    if exit_report is None:
        # An exception cannot be what killed it, and one of commlib's would have had a exit_report.
        exception = printed if exit.code > 0 and not exit.lost else None
        exit_report = ExitReport(exit.rank, exit.time - _SECONDS_TO_NOTICE, exception, False, [])

    if exit.lost and exit.time < stopped_at:
        status, fate = exit.code, f"was lost: {exit.lost}"
    elif exit.time < stopped_at:
        status, fate = (exit.code if exit.code > 0 else 128 - exit.code), _fate(exit.code)
    elif exit_report.exception is not None and exit_report.time < stopped_at - _SECONDS_TO_NOTICE:
        status, fate = 1, "was stopped while it was exiting"
    else:
        return None

    description = f"{_who(exit, host, name)} {fate}"
    if exit_report.exception is not None:
        description += f" after {exit_report.exception}"
    precedence = bool(exit_report.lost), exit_report.collective, exit_report.time
    return WorkerFailure(exit.rank, status, description, precedence, bool(exit.lost))


def unresponsive(
    exit: Exit, host: str, witness: WorkerFailure, exit_report: ExitReport
) -> WorkerFailure:
    """Describe a rank that `witness` lost while it still ran, as a frozen one does."""
    description = f"{_who(exit, host)} was still running when rank {witness.rank} lost it"
    if exit_report.exception is not None:
        description += f": {exit_report.exception.splitlines()[0]}"
    return WorkerFailure(exit.rank, witness.status, description, witness.precedence)


def in_order(failures: Iterable[WorkerFailure | None]) -> list[WorkerFailure]:
    """Return the failures with the first one first."""
    return sorted(filter(None, failures), key=lambda failure: failure.precedence)


def _who(exit: Exit, host: str, name: str | None = None) -> str:
    return f"{name or f'rank {exit.rank}'} on {host}" + (f" (pid {exit.pid})" if exit.pid else "")


def _fate(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL (perhaps for want of memory)"
    if code < 0:
        return f"was killed by {signal_name(-code)}"
    if code - 128 in signal.valid_signals() and code - 128 < signal.SIGRTMIN:
        return f"exited with status {code} (a shell's report of {signal_name(code - 128)})"
    return f"exited with status {code}"
