"""How a job ended, as an exit status and in words."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from commlib._util.text import name_ranks
from commlib.rendezvous.exit_report import ExitReport
from commlib.runtime import failures, records
from commlib.runtime.crew import Crew
from commlib.runtime.events import HostFailed
from commlib.runtime.failures import WorkerFailure
from commlib.runtime.layout import Share
from commlib.runtime.lost_output import LOST_OUTPUT_STATUS
from commlib.runtime.relay import OutputRelay
from commlib.runtime.signals import signal_name
from commlib.runtime.supervisor import Cause, Supervisor
from commlib.runtime.tracebacks import TracebackScanner

TIMEOUT_STATUS = 124  # As coreutils' timeout has it.
_HOSTS_SHOWN = 20


class JobResult(NamedTuple):
    cause: Cause
    failures: list[WorkerFailure]
    """The first failure comes first."""
    stopped: list[int]
    """The ranks that the launcher had to stop."""
    signal: int | None
    """The signal that told the launcher to stop, if one did."""
    host_failures: list[HostFailed]
    """Why the job could not start."""
    notes: list[str]
    """What else the user should know, before the verdict."""
    layout: Sequence[Share]
    lost_output: str | None

    @property
    def status(self) -> int:
        if self.failures:
            return self.failures[0].status
        if self.host_failures:
            return self.host_failures[0].status
        if self.cause is Cause.TIMEOUT:
            return TIMEOUT_STATUS
        if self.cause is Cause.CLOSED_OUTPUT:
            return 128 + signal.SIGPIPE
        if self.signal is not None:
            return 128 + self.signal
        return LOST_OUTPUT_STATUS if self.lost_output else 0

    def summary(self) -> list[str]:
        """Return the launcher's last words. A job that succeeded has none."""
        return [*self.notes, *filter(None, [self.lost_output]), *self._verdict()]

    def _verdict(self) -> list[str]:
        if self.host_failures:
            lines = list(dict.fromkeys(failure.message for failure in self.host_failures))
            if (more := len(lines) - _HOSTS_SHOWN) > 1:
                return [*lines[:_HOSTS_SHOWN], f"and {more} more hosts did not start"]
            return lines
        if self.failures:
            first, *later = self.failures
            lines = []
            if lost := [failure.rank for failure in later if failure.with_host]:
                lines.append(f"also lost {name_ranks(lost)}")
            if failed := [failure.rank for failure in later if not failure.with_host]:
                lines.append(f"{name_ranks(failed)} failed later")
            if stopped := set(self.stopped) - {failure.rank for failure in self.failures}:
                lines.append(f"stopped {self._with_host(stopped)}")
            headline, *details = first.description.splitlines()
            return [*lines, f"first failure: {headline}", *(f"  {line}" for line in details)]
        if self.cause is Cause.TIMEOUT:
            return [f"timed out, and stopped {name_ranks(self.stopped)}"]
        return [] if self.signal is None else [f"stopped by {signal_name(self.signal)}"]

    def _with_host(self, ranks: set[int]) -> str:
        # Ranks that the others waited for in vain are named only here, and their host is suspect.
        hosts = [share.host for share in self.layout if not ranks.isdisjoint(share.ranks)]
        where = f" on {hosts[0]}" if len(hosts) == 1 < len(self.layout) else ""
        return name_ranks(ranks) + where


def conclude(
    supervisor: Supervisor, crew: Crew, exit_reports: Mapping[int, ExitReport], relay: OutputRelay
) -> JobResult:
    """Put together what is known of a job that has ended."""
    cause = supervisor.cause
    never_began = cause in (Cause.HOST_FAILED, Cause.HOST_LATE)
    found = (
        _failures(supervisor, crew, exit_reports, relay.spotters) if cause is Cause.FAILURE else []
    )
    notes = [
        f"lost {share.host}: {host.lost}. Its agent kills whatever is left there."
        for share, host in crew.remote.items()
        if host.lost and not never_began
    ]
    if len(notes) == len(crew.remote) > 1:
        notes.append("every other host was lost, so the fault may be in this host's own link")
    # Not after a signal, which finds the ranks of a healthy job at different calls too.
    if cause in (Cause.FAILURE, Cause.TIMEOUT):
        mismatch = bool(found) and _may_be_a_mismatch(found[0], supervisor, exit_reports)
        notes += records.divergence(records.unhandled(crew.records(), mismatch=mismatch))
    return JobResult(
        cause,
        found,
        supervisor.stopped,
        None if supervisor.signal is None else supervisor.signal.number,
        supervisor.host_failures if never_began else [],
        notes,
        crew.layout,
        relay.lost.summary(),
    )


def _may_be_a_mismatch(
    first: WorkerFailure, supervisor: Supervisor, exit_reports: Mapping[int, ExitReport]
) -> bool:
    if first.rank not in exit_reports:  # A program in C says none.
        exit = supervisor.exits[first.rank]
        return exit.code > 0 and not exit.lost
    # One rank's bad argument is a mismatch on the others.
    return any(exit_report.mismatch for exit_report in exit_reports.values())


def _failures(
    supervisor: Supervisor,
    crew: Crew,
    exit_reports: Mapping[int, ExitReport],
    spotters: Mapping[int, TracebackScanner],
) -> list[WorkerFailure]:
    def failure_of(rank: int) -> WorkerFailure | None:
        if exit_report := exit_reports.get(rank):
            exit_report = replace(exit_report, time=crew.our_time(rank, exit_report.time))
        host, printed = crew.share_of(rank).host, spotters[rank].exception()
        return failures.failure_of(exits[rank], host, exit_report, printed, supervisor.stopped_at)

    exits = supervisor.exits
    found = failures.in_order(map(failure_of, exits))
    if found and (exit_report := exit_reports.get(found[0].rank)):
        outlasted = set(supervisor.stopped) & exits.keys() - {failure.rank for failure in found}
        if (rank := min(outlasted & set(exit_report.lost), default=None)) is not None:
            host = crew.share_of(rank).host
            return [failures.unresponsive(exits[rank], host, found[0], exit_report), *found]
    return found
