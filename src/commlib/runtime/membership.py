"""Decides who is in the job: adds workers, removes them, and says when the job is over.

A fixed job is the simplest case. Its workers fill their slots once and keep them, and none asks
for a generation, so it is over when all have exited.
"""

import math
import signal
from collections.abc import Mapping
from typing import NamedTuple

from commlib._rpc import Message
from commlib._util.text import counted
from commlib.rendezvous import elastic_protocol as protocol
from commlib.rendezvous.elastic_server import ElasticServer
from commlib.rendezvous.server import RendezvousServer
from commlib.runtime.failures import SETTLE_SECONDS, WorkerFailure
from commlib.runtime.generations import Generations
from commlib.runtime.pool import WorkerPool
from commlib.runtime.providers.base import JobContext
from commlib.runtime.result import Cause
from commlib.runtime.workers import State, Worker, WorkerTable


class Ending(NamedTuple):
    cause: Cause
    reason: str = ""


class Membership:
    def __init__(
        self, context: JobContext, table: WorkerTable, pool: WorkerPool, server: RendezvousServer
    ) -> None:
        self.now = 0.0
        """The driver's clock, which the driver advances."""
        self.is_over = False
        self.latest_failure: WorkerFailure | None = None
        self.generations = Generations(context.job, table)
        self._job, self._scaling = context.job, context.job.bounds
        self._warn = context.output.warn
        self._table, self._pool, self._server = table, pool, server
        self._heartbeat_timeout = context.job.settings().heartbeat_timeout
        self._has_enough_slots = False
        self._announced = 0  # The latest generation that was told of a change.
        self._warned_of_shortage = False
        self._discovery_error: str | None = None

    def on_hosts(self, slots: Mapping[str, int]) -> None:
        table = self._table
        if self._discovery_error is not None:
            self._warn("host discovery works again")
        lacked_successor = table.lacks_successor()
        table.slots, self._discovery_error = slots, None
        if table.members() and table.lacks_successor() and not lacked_successor:
            self._warn(
                "host discovery names none of the job's hosts. "
                "They stay until a worker is ready on another."
            )

    def on_discovery_error(self, reason: str) -> None:
        if self._discovery_error is None:
            self._warn(f"{reason}. The hosts stay as they were.")
        self._discovery_error = reason

    def on_message(self, worker: Worker, message: Message) -> None:
        generations = self.generations
        match message:
            case protocol.Waiting() if worker.active or self._left_for_next_generation(worker):
                worker.enter(State.WAITING, self.now)
            # Once the job is over, its signal is on the way, and it must not seem to succeed.
            case protocol.Waiting() if not self.is_over:
                self._send(worker, protocol.Leave("the job goes on without it"))
                if not worker.excused:
                    self._expel(worker, "was dropped by the others", self._job.grace)
            case _ if not worker.active:
                pass
            case protocol.Ping():
                worker.pinged_at, worker.answered_at = math.inf, self.now
            case protocol.Joined(number) if number == generations.current.number:
                if generations.join(worker, self.now) and generations.resets:
                    self._announce_reset(len(generations.current.workers))
                if generations.drop_if_late(worker):
                    self._let_dropped_exit(worker)
            case protocol.Shrank():
                self._on_shrink(message)

    def on_exit(self, worker: Worker, failure: WorkerFailure | None) -> None:
        assert worker.exit is not None
        if worker.exit.code != 0 and not worker.exit.lost:
            for other in self._table.active():
                self._send(other, protocol.WorkerDied(worker.id))
        if worker.state is not State.STOPPING:
            worker.enter(State.EXITED, self.now)
            self._pool.exclude(worker)
        if worker.excused:
            pass
        elif failure is not None:
            self.on_failure(worker, failure)
        elif self.is_over or worker.is_server:
            pass
        elif self.generations.counts(worker):
            self.generations.finished.append(worker)
        else:
            self._warn(f"{worker.name} on {worker.machine} exited, but the job goes on")
            self._pool.cool_down(worker.host, self.now)
        # What it leaves running may stay until the end, unless a replacement needs the slot.
        if worker.is_elastic and worker.state is State.EXITED:
            self._terminate(worker)

    def on_failure(self, worker: Worker, failure: WorkerFailure) -> None:
        worker.failure, worker.excused = failure, True
        if self.generations.counts(worker):
            self.generations.failed.append(worker)
        if worker.active:
            self._terminate(worker)
        if worker.is_elastic and not self.is_over:
            # All the workers of a host that cannot start fail in the same words.
            previous, self.latest_failure = self.latest_failure, failure
            is_repeated = previous is not None and previous.description == failure.description
            if not (is_repeated and self._pool.is_cooling_down(worker.host, self.now)):
                self._warn(failure.description.splitlines()[0])
            self._pool.cool_down(worker.host, self.now)

    def kill_overdue(self) -> None:
        for worker in self._table.in_state(State.LEAVING):
            if self.now >= worker.kill_at:
                if not worker.excused:
                    self._expel(worker, "was dropped by the others, and killed")
                self._pool.stop([worker], None, 0, self.now)

    def step(self) -> Ending | None:
        """Act on the table as it is now. Return why the job is over, if it is."""
        table, generations = self._table, self.generations
        self._dismiss_unwanted()
        self._expel_unresponsive()
        self._has_enough_slots |= sum(table.slots.values()) >= self._scaling.n
        state_is_lost = generations.state_is_lost
        self._pool.start_pending(self.now)
        if self._has_enough_slots and not generations.finished and not state_is_lost:
            self._add_workers()
        # A member that the others have dropped may yet exit, and its status says why.
        awaits_exit = any(worker.is_member for worker in table.in_state(State.LEAVING))
        if state_is_lost or (not table.active() and (generations.finished or generations.failed)):
            return None if awaits_exit else self._conclude()
        if generations.exhausted and generations.waiting_since() < math.inf:
            reason = f"the job needs another reset, and its limit is {self._scaling.reset_limit}"
            return None if awaits_exit else Ending(Cause.RESET_LIMIT, reason)
        if isinstance(self._server, ElasticServer) and (new := generations.form_next(self.now)):
            self._server.start_generation(new)
            self._warned_of_shortage = False
            return None
        self._announce_change()
        return self._check_minimum()

    def dismiss(self, worker: Worker, reason: str) -> None:
        """Remove a worker that has done nothing wrong."""
        worker.excused, worker.is_member = True, False
        if worker.state is State.WAITING:
            self._send(worker, protocol.Leave(reason))
            self._let_exit(worker, self._job.grace)
        else:
            self._terminate(worker)

    def decisive_failures(self) -> list[WorkerFailure]:
        """Return the failures that the job has not survived."""
        # The workers that did start were not told of those whose host was never ready.
        failed = (w for w in self.generations.failed if w.was_started or not self._pool.has_started)
        failures = (worker.failure for worker in failed if worker.failure)
        return [each for each in failures if each.decisive or not self.generations.finished]

    def _add_workers(self) -> None:
        table, pool = self._table, self._pool
        reached_init = self.generations.begun or bool(table.in_state(State.WAITING))
        if reached_init or self._is_too_small_to_start():
            pool.fill(self.now, retry_failed_hosts=True)
        # So far a failure is more likely the command's fault than a host's. And the command may
        # never call init, as one that uses only torch.distributed, so that no newcomer could join.
        elif not pool.has_started or len(table.active()) < self._scaling.minimum:
            pool.fill(self.now, retry_failed_hosts=False)

    def _on_shrink(self, report: protocol.Shrank) -> None:
        if (dropped := self.generations.shrink(report, self.now)) is None:
            return
        for worker in dropped:
            self._let_dropped_exit(worker)
        if report.going_on:
            self._announce_reset(len(report.ranks))

    def _let_dropped_exit(self, worker: Worker) -> None:
        # One that is already exiting gets longer, since its status says why.
        was_waiting = worker.state is State.WAITING
        is_exiting = worker.id in self._server.exit_reports
        self._let_exit(worker, SETTLE_SECONDS + (self._job.grace if is_exiting else 0))
        if was_waiting:
            self.on_message(worker, protocol.Waiting())

    def _left_for_next_generation(self, worker: Worker) -> bool:
        """A death at the commit that announces a change can send only some ranks back to init."""
        was_dropped = worker.state is State.LEAVING and not worker.excused
        is_announced = self._announced == worker.generation == self.generations.current.number
        return was_dropped and is_announced and not self.is_over

    def _dismiss_unwanted(self) -> None:
        table, generations = self._table, self.generations
        members, has_finished = table.members(), generations.begun and generations.finished
        for worker in table.newcomers(State.PENDING, State.STARTED, State.WAITING):
            if has_finished:
                self.dismiss(worker, "training has finished")
            elif not table.wanted(worker):
                self.dismiss(worker, "its host was removed")
        if has_finished or generations.awaited():
            return
        # If none is wanted, the oldest stays until it has handed on the state.
        for worker in members[not any(map(table.wanted, members)) :]:
            if worker.state is State.WAITING and not table.wanted(worker):
                self._warn(f"{worker.name} leaves, as its slot on {worker.host} was removed")
                self.dismiss(worker, "its host was removed")

    def _expel_unresponsive(self) -> None:
        """Kill the workers that keep the others waiting, and are frozen or never come."""
        generations, now = self.generations, self.now
        timeout, heartbeat = self._scaling.timeout, self._heartbeat_timeout
        waiting_since = generations.waiting_since()
        for worker in generations.awaited():
            if now - worker.pinged_at >= heartbeat:
                self._expel(worker, f"did not respond for {heartbeat:g} s, and was killed")
            elif now - max(worker.since, waiting_since) >= timeout:
                self._expel(worker, f"kept the others waiting for {timeout:g} s, and was killed")
            elif worker.pinged_at == math.inf and now - worker.answered_at >= heartbeat / 4:
                worker.pinged_at = now
                self._send(worker, protocol.Ping())
        for worker in self._table.in_state(State.STARTED) if generations.begun else ():
            if now - worker.since >= (limit := max(timeout, self._job.start_timeout)):
                self._expel(worker, f"did not reach init within {limit:g} s, and was killed")

    def _announce_change(self) -> None:
        current = self.generations.current
        if self._announced < current.number and self.generations.change_is_due(self.now):
            self._announced = current.number
            for worker in self._table:
                if worker.id in current.workers:
                    self._send(worker, protocol.HostsChanged())

    def _is_too_small_to_start(self) -> bool:
        """Tell whether so many hosts have failed that the first workers must wait for more."""
        return not self._pool.has_started and 0 < len(self._table.active()) < self._scaling.minimum

    def _check_minimum(self) -> Ending | None:
        table, generations, scaling = self._table, self.generations, self._scaling
        if not self._has_enough_slots or not table.active():
            since, slots = 0.0, sum(table.slots.values())
            shortage = f"the hosts have {slots} of the {scaling.n} slots that the job starts with"
            is_certain = bool(table.slots) or self._discovery_error is not None
        elif self._is_too_small_to_start():
            since, count, is_certain = 0.0, len(table.active()), True
            shortage = f"the job has {count} of the {scaling.minimum} workers that it needs"
        elif not generations.awaited() and (count := len(generations.ready())) < generations.needed:
            since = generations.waiting_since()
            shortage = f"the job has {count} of the {generations.needed} workers that it needs"
            is_certain = generations.begun or len(table.active()) < generations.needed
        else:
            return None
        if self.now - since >= scaling.timeout:
            reason = f"{shortage}, and has waited for {scaling.timeout:g} s"
            error = self._discovery_error
            return Ending(Cause.TOO_FEW, reason + (f" ({error})" if error else ""))
        if is_certain and since < math.inf and not self._warned_of_shortage:
            self._warned_of_shortage = True
            self._warn(f"{shortage}, and waits up to {scaling.timeout:g} s for more")
        return None

    def _conclude(self) -> Ending:
        """Judge a job that has no member left."""
        generations = self.generations
        if not generations.finished:
            if not (generations.begun or any(worker.exit for worker in generations.failed)):
                return Ending(Cause.START_FAILED)
            is_elastic = self._job.scaling is not None
            return Ending(Cause.FAILURE, "no worker is left to carry on" if is_elastic else "")
        if self.decisive_failures():
            return Ending(Cause.FAILURE)
        if not generations.resets and self.latest_failure is None:
            return Ending(Cause.FINISHED)
        ranks, resets = len(generations.finished), generations.resets
        summary = f"finished with {counted(ranks, 'rank')} after {counted(resets, 'reset')}"
        return Ending(Cause.FINISHED, summary)

    def _expel(self, worker: Worker, fate: str, grace: float = 0.0) -> None:
        self._let_exit(worker, grace)
        description = f"{worker.name} on {worker.machine} {fate}"
        decisive = worker.rank == 0
        failure = WorkerFailure(worker.id, worker.last_rank, 1, description, decisive=decisive)
        self.on_failure(worker, failure)

    def _let_exit(self, worker: Worker, seconds: float) -> None:
        if worker.state is not State.STOPPING:
            worker.enter(State.LEAVING, self.now)
            worker.kill_at = self.now + seconds
            self._pool.exclude(worker)

    def _terminate(self, worker: Worker) -> None:
        self._pool.stop([worker], signal.SIGTERM, self._job.grace, self.now)

    def _announce_reset(self, size: int) -> None:
        self._warn(f"reset {self.generations.resets}: going on with {counted(size, 'rank')}")

    def _send(self, worker: Worker, message: Message) -> None:
        if isinstance(self._server, ElasticServer):
            self._server.send(worker.id, message)
