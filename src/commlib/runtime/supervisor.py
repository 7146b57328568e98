"""Watching a running job, and deciding when and how it is stopped."""

import enum
import math
import queue
import signal
import time
from contextlib import suppress

from commlib._util.deadline import Deadline
from commlib.rendezvous.server import RendezvousServer
from commlib.runtime import signals
from commlib.runtime.crew import Crew
from commlib.runtime.events import Event, Events, Exit, HostFailed, OutputClosed, Signalled

SETTLE_SECONDS = 2.0
"""After a failure: a second for the others to raise PeerLostError, and one to act on it."""

# Wrappers such as `timeout` send a signal both to their child and to its process group.
ECHO_SECONDS = 0.25
_LEFTOVER_NAP = 0.02


class Cause(enum.Enum):
    """Why a job ended."""

    FINISHED = enum.auto()
    FAILURE = enum.auto()
    SIGNAL = enum.auto()
    TIMEOUT = enum.auto()
    CLOSED_OUTPUT = enum.auto()
    HOST_FAILED = enum.auto()
    HOST_LATE = enum.auto()
    # Only for an elastic job.
    TOO_FEW = enum.auto()
    RESET_LIMIT = enum.auto()


class Supervisor:
    def __init__(
        self,
        n: int,
        ranks: Crew,
        hub: RendezvousServer,
        events: Events,
        grace: float,
        give_up_at: float,
    ) -> None:
        self.cause = Cause.FINISHED
        self.exits: dict[int, Exit] = {}
        self.signal: Signalled | None = None
        self.stopped_at = math.inf
        self.stopped: list[int] = []
        """The ranks that were still running when the job was told to stop."""
        self.host_failures: list[HostFailed] = []
        self._n = n
        self._give_up_at = give_up_at
        self._ranks = ranks
        self._hub = hub
        self._events = events
        self._grace = grace
        self._failed_at = math.inf
        self._kill_at = math.inf

    def await_hosts(self, timeout: float) -> bool:
        """Return whether all are ready. Until then no rank starts, so a bad host costs nothing."""
        late_at = time.monotonic() + timeout
        deadline = Deadline.until(min(late_at, self._give_up_at))
        while self.cause is Cause.FINISHED and (unready := self._ranks.unready()):
            if not deadline.expired:
                self._take_events(deadline.poll_interval())
            elif self._give_up_at < late_at:
                self._stop(Cause.TIMEOUT, signal.SIGTERM)
            else:
                self._conclude(Cause.HOST_LATE)
                self.stopped = [rank for host in unready for rank in host.share.ranks]
                self.host_failures += [HostFailed(host.why_late(timeout)) for host in unready]
        return self.cause is Cause.FINISHED

    def supervise(self) -> None:
        """Return when every process has ended, or when those that are left should be killed."""
        due_at, deadline = math.inf, Deadline(math.inf)
        while True:
            is_stopped = self.stopped_at < math.inf
            moment = self._kill_at if is_stopped else min(self._give_up_at, self._settled_at())
            if moment != due_at:
                due_at, deadline = moment, Deadline.until(moment)
            nap = deadline.poll_interval()
            # Parameter servers have further ranks, and run until they are stopped.
            if self.exits.keys() >= set(range(self._n)):
                if not self._ranks.any_alive():
                    return
                # A wrapper script dies at once, but the rank behind it is owed its grace.
                if not is_stopped:
                    self._stop(Cause.FINISHED, signal.SIGTERM)
                    continue
                nap = _LEFTOVER_NAP
            if not deadline.expired:
                self._take_events(nap)
            elif is_stopped:
                return
            else:
                self._stop(Cause.TIMEOUT, signal.SIGTERM)

    def collect(self) -> bool:
        """Once all is killed: take in late events. Return whether to go on waiting for output."""
        while not self._events.empty():
            event = self._events.get()
            if isinstance(event, Exit):
                self.exits[event.rank] = event
            elif isinstance(event, OutputClosed):
                self._conclude(Cause.CLOSED_OUTPUT)
            elif isinstance(event, HostFailed) and self.cause is Cause.HOST_FAILED:
                self.host_failures.append(event)
            elif isinstance(event, Signalled) and event.number in signals.STOPPING:
                self._conclude(Cause.SIGNAL)
                self.signal = self.signal or event
        return self.signal is None and self.cause is not Cause.TIMEOUT

    def _take_events(self, seconds: float) -> None:
        with suppress(queue.Empty):
            self._handle(self._events.get(timeout=seconds))
        for _ in range(self._events.qsize()):
            self._handle(self._events.get())

    def _handle(self, event: Event) -> None:
        if isinstance(event, Exit):
            self.exits[event.rank] = event
            self._hub.report_exit(event.rank)
            has_failed = event.code != 0 and not self._lost_only_workers(event)
            if has_failed and self.stopped_at == math.inf:
                self._conclude(Cause.FAILURE)
                # The others learn of a silent host no sooner than we do, and need their time too.
                noticed_at = time.monotonic() if event.lost else event.time
                self._failed_at = min(self._failed_at, noticed_at)
        elif isinstance(event, OutputClosed):
            self._stop(Cause.CLOSED_OUTPUT, signal.SIGTERM)
        elif isinstance(event, HostFailed):
            self.host_failures.append(event)
            self._stop(Cause.HOST_FAILED, signal.SIGTERM)
            self._kill_at = self.stopped_at  # The job has hardly begun, and has nothing to save.
        elif isinstance(event, Signalled):
            self._on_signal(event)

    def _lost_only_workers(self, exit: Exit) -> bool:
        """Tell whether a server ended for the loss of workers. Their own statuses judge that."""
        exit_report = self._hub.exit_reports.get(exit.rank)
        lost = exit_report.lost if exit_report else []
        return exit.rank >= self._n and bool(lost) and max(lost) < self._n

    def _on_signal(self, event: Signalled) -> None:
        if event.number == signal.SIGTSTP:
            # The kernel discards SIGTSTP for a process group that has no terminal.
            self._ranks.send(signal.SIGSTOP)
            self._ranks.flush()
            signals.suspend_self()
            self._ranks.send(signal.SIGCONT)
        elif event.number in signals.PASSING:
            self._ranks.send(event.number)
        elif self.signal is None:
            self.signal = event
            self._stop(Cause.SIGNAL, event.number)
        elif event.time - self.signal.time > ECHO_SECONDS:
            self._kill_at = event.time

    def _settled_at(self) -> float:
        # A rank that the others have lost is on its way out, and its status is the one to report.
        exit_reports = self._hub.exit_reports.copy().values()
        leaving = any(rank not in self.exits for each in exit_reports for rank in each.lost)
        return self._failed_at + SETTLE_SECONDS + (self._grace if leaving else 0)

    def _conclude(self, cause: Cause) -> None:
        if self.cause is Cause.FINISHED:
            self.cause = cause

    def _stop(self, cause: Cause, number: int) -> None:
        self._conclude(cause)
        if self.stopped_at == math.inf:
            self.stopped_at = time.monotonic()
            self.stopped = [rank for rank in range(self._n) if rank not in self.exits]
            self._kill_at = self.stopped_at + self._grace
            self._ranks.send(number)
            self._ranks.send(signal.SIGCONT)  # A stopped process acts on no other signal.
