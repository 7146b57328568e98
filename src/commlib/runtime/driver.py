"""The driver: the one loop that runs a job, from its first process to its last."""

import dataclasses
import math
import os
import queue
import signal
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress

from commlib._util import log
from commlib._util.deadline import Deadline
from commlib.rendezvous.elastic_server import ElasticServer, FromWorker
from commlib.rendezvous.role_server import RoleServer
from commlib.rendezvous.secret import new_secret
from commlib.rendezvous.server import RendezvousServer
from commlib.runtime import discovery, events, records, signals
from commlib.runtime.addresses import JoinToken
from commlib.runtime.events import HOST_FAILURE, Event, WorkerExited
from commlib.runtime.failures import SETTLE_SECONDS, WorkerFailure, root_cause_first
from commlib.runtime.job import Job
from commlib.runtime.membership import Ending, Membership
from commlib.runtime.output import OutputRelay
from commlib.runtime.pool import WorkerPool
from commlib.runtime.providers.base import JobContext, Provider
from commlib.runtime.result import Cause, JobResult
from commlib.runtime.workers import State, Worker, WorkerTable

# A signal that lands on another thread does not wake this one, so no sleep is longer.
_TICK = 0.2
# Time in which the driver did not run, as after Ctrl-Z, counts against no worker and no host.
_LONGEST_TICK = 1.0
# Wrappers such as `timeout` send a signal both to their child and to its process group.
_DUPLICATE_SIGNAL_SECONDS = 0.25

# Each with the time of its arrival. Unlike other queues, this one may be fed by a signal handler.
_Events = queue.SimpleQueue[tuple[float, Event]]


def run_job(job: Job, provider: Provider, cancel: threading.Event | None = None) -> JobResult:
    """Run `job` on the provider's workers, and close the provider. No worker is left behind.

    Another thread may set `cancel` to stop the job. An OSError or a CommError means that the job
    never began.
    """
    arrivals = _Events()

    def report(event: Event) -> None:
        arrivals.put((time.monotonic(), event))

    with ExitStack() as stack:
        stack.callback(provider.close)
        stack.enter_context(signals.intercepted(lambda number: report(events.Signalled(number))))
        settings = job.settings()
        stack.enter_context(log.level(settings.log_level))
        listener, endpoints = provider.listen(settings)
        stack.enter_context(listener)
        secret = os.fsencode(settings.secret or new_secret())
        server: RendezvousServer
        if job.scaling is not None:
            server = ElasticServer(listener, secret, report)
        else:
            server = (RoleServer if job.servers else RendezvousServer)(listener, secret, job.n)
        stack.enter_context(closing(server)).serve_job()

        output = OutputRelay(job, lambda: report(events.OutputClosed()))
        token = JoinToken(endpoints, secret, settings.interface, settings.ports)
        context = JobContext(job, token, report, output)
        driver = _Driver(context, provider, server, arrivals, cancel or threading.Event())
        stack.callback(output.finish, driver.waits_for_reader)
        provider.open(context)
        if job.scaling is not None:
            stack.enter_context(discovery.polling(provider.discover, report))
        else:
            report(events.HostsFound(dict(provider.discover())))
        with closing(provider):
            driver.run()
    return driver.result()


class _Driver:
    def __init__(
        self,
        context: JobContext,
        provider: Provider,
        server: RendezvousServer,
        arrivals: _Events,
        cancel: threading.Event,
    ) -> None:
        self._job, self._output = context.job, context.output
        self._provider, self._server = provider, server
        self._arrivals, self._cancel = arrivals, cancel
        self._table = WorkerTable()
        self._pool = WorkerPool(context, provider, self._table, server)
        self._membership = Membership(context, self._table, self._pool, server)
        self._ending: Ending | None = None
        self._failed_at = math.inf
        self._stopped_at = math.inf
        self._signal: int | None = None
        self._signalled_at = math.inf
        self._last_workers: list[Worker] = []
        self._stopped: list[Worker] = []
        self._lost_hosts: dict[str, str] = {}
        self._has_run = False

    @property
    def _now(self) -> float:
        return self._membership.now

    def run(self) -> None:
        """Return when the job is over, and every worker has been released."""
        deadline = Deadline(self._job.timeout or math.inf)
        read_at = time.monotonic()
        try:
            while not self._membership.is_over or self._table.workers:
                with suppress(queue.Empty):
                    self._handle(*self._arrivals.get(timeout=_TICK))
                before, read_at = read_at, time.monotonic()
                self._membership.now += min(read_at - before, _LONGEST_TICK)
                if read_at - before > 3 * _TICK:
                    time.sleep(_TICK)  # The threads that bring the events may not have run either.
                # After the clock, so that nobody is late whose answer is in the queue.
                self._handle_queued()
                self._provider.poll(self._now)
                self._membership.kill_overdue()
                if not self._membership.is_over:
                    self._decide(deadline)
            self._has_run = True
        finally:
            self._table.workers.clear()

    def waits_for_reader(self) -> bool:
        """After `run`: tell whether to go on waiting for a slow reader of the output."""
        self._handle_queued()
        cause = self._ending and self._ending.cause
        is_urgent = self._signal is not None or cause in (Cause.TIMEOUT, Cause.CANCELLED)
        return self._has_run and not is_urgent

    def result(self) -> JobResult:
        self._handle_queued()
        assert self._ending is not None
        cause, generations = self._ending.cause, self._membership.generations
        failures = self._membership.decisive_failures()
        latest = list(filter(None, [self._membership.latest_failure]))
        running = {w.last_rank: w.full_name for w in self._stopped}
        notes = [
            f"lost {host}: {reason}. Its agent kills whatever is left there."
            for host, reason in self._lost_hosts.items()
        ]
        machines = {worker.machine for worker in self._last_workers}
        if len(notes) > 1 and machines - {socket.gethostname()} <= self._lost_hosts.keys():
            notes.append("every other host was lost, so the fault may be in this host's own link")
        # Not after a signal, which finds the ranks of a healthy job at different calls too.
        if cause in (Cause.FAILURE, Cause.TIMEOUT, Cause.TOO_FEW, Cause.RESET_LIMIT):
            found = {w.last_rank: w.exit.record for w in self._last_workers if w.exit}
            notes += records.explain({rank: each for rank, each in found.items() if each}, failures)
        if cause in (Cause.FAILURE, Cause.START_FAILED, Cause.START_TIMEOUT):
            failures = root_cause_first(failures, running) or latest
        else:
            failures = latest if cause in (Cause.TOO_FEW, Cause.RESET_LIMIT) else []
        finished = sorted(generations.finished, key=lambda worker: worker.last_rank)
        return JobResult(
            cause=cause,
            reason=self._ending.reason,
            failures=failures,
            stopped={w.last_rank: w.machine if len(machines) > 1 else "" for w in self._stopped},
            signal=self._signal,
            notes=notes,
            lost_output=self._output.lost.summary(),
            replies=[worker.exit.reply for worker in finished if worker.exit],
        )

    def _handle_queued(self) -> None:
        for _ in range(self._arrivals.qsize()):
            self._handle(*self._arrivals.get())

    def _handle(self, arrived_at: float, event: Event) -> None:
        worker = self._table.workers.get(getattr(event, "worker", -1))
        match event:
            case events.Signalled(number):
                self._on_signal(number, arrived_at)
            case events.OutputClosed():
                self._stop(Ending(Cause.CLOSED_OUTPUT))
            case events.HostsFound(slots) if not self._membership.is_over:
                self._membership.on_hosts(slots)
            case events.DiscoveryFailed(reason) if not self._membership.is_over:
                self._membership.on_discovery_error(reason)
            case events.HostReady(host, info) if host in self._pool.hosts:
                self._pool.hosts[host] = info
            case events.HostLost(host, reason, silence):
                self._on_host_lost(host, reason, arrived_at - silence)
            case _ if worker is None:
                pass
            case FromWorker(_, message):
                self._membership.on_message(worker, message)
            case events.WorkerStarted(_, pid):
                worker.pid = pid
            case events.StartFailed(_, message, status):
                is_here = worker.state is State.PENDING or worker.host == socket.gethostname()
                where = "" if is_here else f"cannot start ranks on {worker.host}: "
                self._on_start_failure(worker, where + message, status)
            case WorkerExited():
                self._on_exit(worker, event, arrived_at)
            case events.WorkerReleased():
                self._pool.remove(worker)

    def _on_exit(self, worker: Worker, exit: WorkerExited, exited_at: float) -> None:
        if worker.exit is not None:
            return
        worker.exit, worker.pid = exit, exit.pid or worker.pid
        report = self._server.exit_reports.get(worker.id)
        failure = WorkerFailure.of_exit(
            exit, exited_at, worker.last_rank, worker.full_name, report, self._stopped_at
        )
        if failure is not None:
            failure = dataclasses.replace(failure, decisive=self._is_decisive(worker, failure))
            if failure.decisive and not worker.excused:
                self._on_fatal(worker, Cause.FAILURE)
        self._membership.on_exit(worker, failure)

    def _is_decisive(self, worker: Worker, failure: WorkerFailure) -> bool:
        """Tell whether a failure fails the job even if every other worker finishes."""
        assert worker.exit is not None
        if worker.is_server:  # If it only lost workers, their own statuses decide.
            return not failure.lost or max(failure.lost) >= self._job.n
        # After elastic training only an error matters, or the death of the rank that saves.
        is_error = worker.exit.code > 0 and not worker.exit.lost
        return not worker.is_elastic or is_error or worker.rank == 0

    def _on_start_failure(
        self, worker: Worker, message: str, status: int, cause: Cause = Cause.START_FAILED
    ) -> None:
        if worker.active:
            self._on_fatal(worker, cause)
            failure = WorkerFailure(worker.id, worker.last_rank, status, message)
            self._membership.on_failure(worker, failure)

    def _on_fatal(self, worker: Worker, cause: Cause) -> None:
        """A job that cannot replace a failed worker is below its minimum for good."""
        if not worker.is_elastic and self._ending is None:
            self._ending, self._failed_at = Ending(cause), self._now

    def _on_host_lost(self, host: str, reason: str, lost_at: float) -> None:
        for worker in [worker for worker in self._table if worker.host == host]:
            if worker.state is State.PENDING:
                message = f"cannot start ranks on {host}: {reason}"
                self._on_start_failure(worker, message, HOST_FAILURE)
            elif worker.was_started:
                if not worker.is_elastic:
                    self._lost_hosts[host] = reason
                exit = WorkerExited(worker.id, worker.pid, HOST_FAILURE, lost=reason)
                self._on_exit(worker, exit, lost_at)
            self._pool.remove(worker)

    def _on_signal(self, number: int, arrived_at: float) -> None:
        table, pool = self._table, self._pool
        if number == signal.SIGTSTP:
            # The kernel discards SIGTSTP for a process group that has no terminal.
            pool.signal(table, signal.SIGSTOP)
            signals.suspend_self()
            pool.signal(table, signal.SIGCONT)
        elif number in signals.PASSING:
            # A newcomer that is still starting has no handler yet, and would die of it.
            pool.signal(table.members() or table, number)
        elif self._signal is None:
            self._signal, self._signalled_at = number, arrived_at
            self._stop(Ending(Cause.SIGNAL), number)
        elif arrived_at - self._signalled_at > _DUPLICATE_SIGNAL_SECONDS:
            pool.stop(list(table), None, 0, self._now)

    def _decide(self, deadline: Deadline) -> None:
        for worker, message in list(self._pool.overdue(self._now)):
            self._on_start_failure(worker, message, HOST_FAILURE, Cause.START_TIMEOUT)
        if self._ending is None:
            ending = self._membership.step()
        else:
            ending = self._ending if self._has_settled() else None
        if ending is not None:
            self._stop(ending)
        elif self._cancel.is_set():
            self._stop(Ending(Cause.CANCELLED))
        elif deadline.expired:
            self._stop(Ending(Cause.TIMEOUT, f"did not finish within {deadline.timeout:g} s"))

    def _has_settled(self) -> bool:
        """After a fatal failure: tell whether the others have had time to fail by themselves."""
        assert self._ending is not None
        if self._ending.cause is not Cause.FAILURE or not self._table.active():
            return True
        # A rank that the others have lost is on its way out, and its status is the one to report.
        failed = self._membership.generations.failed
        blamers = [*self._server.exit_reports.copy().values(), *(w.failure for w in failed)]
        lost = {rank for each in blamers if each for rank in each.lost}
        is_exiting = any(worker.active and worker.rank in lost for worker in self._table)
        return self._now >= self._failed_at + SETTLE_SECONDS + (
            self._job.grace if is_exiting else 0
        )

    def _stop(self, ending: Ending, number: int = signal.SIGTERM) -> None:
        if self._ending is None or self._ending.cause is Cause.FINISHED:
            self._ending = ending
        membership, table = self._membership, self._table
        if membership.is_over:
            return
        membership.is_over, self._stopped_at = True, time.monotonic()
        generations = membership.generations
        self._stopped = list(filter(generations.counts, table.active()))
        counted = filter(generations.counts, table)
        self._last_workers = [*generations.failed, *generations.finished, *counted]
        if self._ending.cause is Cause.FINISHED:
            for worker in table.active():
                membership.dismiss(worker, "training has finished")
        # A job that could not start has nothing to save.
        never_began = self._ending.cause in (Cause.START_FAILED, Cause.START_TIMEOUT)
        rest = [worker for worker in table if worker.state not in (State.LEAVING, State.STOPPING)]
        self._pool.stop(rest, number, 0 if never_began else self._job.grace, self._now)
