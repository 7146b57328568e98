"""Running an elastic job: the loop that hears every event and takes every decision."""

import math
import queue
import signal
import time
from collections.abc import Mapping
from contextlib import suppress

from commlib._util.deadline import Deadline
from commlib._util.text import counted
from commlib.rendezvous import elastic_protocol as protocol
from commlib.rendezvous.elastic_protocol import Joined, Ping, Shrank, Waiting
from commlib.rendezvous.elastic_server import ElasticServer
from commlib.runtime import failures, signals
from commlib.runtime.elastic import events as ev
from commlib.runtime.elastic.generations import Generations
from commlib.runtime.elastic.limits import Limits
from commlib.runtime.elastic.roster import Entry, Stage, WorkerTable
from commlib.runtime.elastic.staff import Starter, WorkerPool
from commlib.runtime.elastic.verdict import Loss, Verdict
from commlib.runtime.events import OutputClosed, Signalled
from commlib.runtime.failures import WorkerFailure
from commlib.runtime.sinks import say
from commlib.runtime.supervisor import ECHO_SECONDS, SETTLE_SECONDS, Cause
from commlib.settings import Settings

_NAP = 0.1
# Time in which the driver did not run, as after Ctrl-Z, is held against nobody.
_LONGEST_TICK = 1.0


class Driver:
    def __init__(
        self,
        limits: Limits,
        starter: Starter,
        hub: ElasticServer,
        events: ev.Events,
        env: Mapping[str, str],
        settings: Settings,
        grace: float,
    ) -> None:
        self._limits = limits
        self._starter = starter
        self._hub = hub
        self._events = events
        self._settings = settings
        self._grace = grace
        self._roster = WorkerTable()
        self._generations = Generations(self._roster, limits)
        self._staff = WorkerPool(self._roster, limits, starter, hub, env, self._say)
        self._now = 0.0
        self._hiring = False
        self._announced = 0  # The latest generation that was told to meet again.
        self._said_short = False
        self._discovery_trouble: str | None = None
        self._latest_loss: Loss | None = None
        self._verdict: Verdict | None = None
        self._signal: Signalled | None = None

    def run(self, timeout: float | None = None) -> Verdict:
        """Return when the job is over, and every worker has been released."""
        read_at = time.monotonic()
        deadline = Deadline(math.inf if timeout is None else timeout)
        while self._verdict is None or self._roster.entries:
            with suppress(queue.Empty):
                self._handle(self._events.get(timeout=_NAP))
            before, read_at = read_at, time.monotonic()
            self._now += min(read_at - before, _LONGEST_TICK)
            if read_at - before > 3 * _NAP:
                time.sleep(_NAP)  # The threads that bring the events may not have run either.
            # After the clock, so that nobody is late whose answer is in the queue.
            for _ in range(self._events.qsize()):
                self._handle(self._events.get())
            self._end_the_overdue()
            if self._verdict is None:
                self._decide()
            if deadline.expired:
                self._end(Verdict(Cause.TIMEOUT, f"the job did not finish within {timeout:g} s"))
        if self._verdict.cause in (Cause.TOO_FEW, Cause.RESET_LIMIT):
            return self._verdict._replace(loss=self._latest_loss)
        return self._verdict

    def _handle(self, event: ev.Event) -> None:
        if isinstance(event, ev.Offered):
            self._on_offer(event.hosts)
        elif isinstance(event, ev.NotOffered):
            if self._discovery_trouble is None:
                self._say(f"warning: {event.why}. The hosts stay as they were.")
            self._discovery_trouble = event.why
        elif isinstance(event, ev.Ended):
            if entry := self._roster.entries.get(event.exit.rank):
                self._on_end(entry, event)
        elif isinstance(event, ev.NotStarted):
            if (entry := self._roster.entries.get(event.worker)) and entry.active:
                order = False, False, time.monotonic()
                self._lose(entry, WorkerFailure(event.worker, event.status, event.message, order))
        elif isinstance(event, ev.Released):
            self._roster.entries.pop(event.worker)
        elif isinstance(event, Signalled):
            self._on_signal(event)
        elif isinstance(event, OutputClosed):
            self._end(Verdict(Cause.CLOSED_OUTPUT))
        elif entry := self._roster.entries.get(event.worker):
            self._on_news(entry, event.message)

    def _on_offer(self, hosts: Mapping[str, int]) -> None:
        roster = self._roster
        if self._discovery_trouble is not None:
            self._say("host discovery works again")
        was_stranded = roster.stranded()
        roster.hosts, self._discovery_trouble = hosts, None
        if roster.members() and roster.stranded() and not was_stranded:
            self._say(
                "warning: host discovery names none of the job's hosts. "
                "They stay until a worker is ready on another."
            )

    def _on_news(self, entry: Entry, news: Waiting | Ping | Joined | Shrank) -> None:
        generations = self._generations
        if isinstance(news, Waiting) and self._left_to_meet(entry):
            entry.enter(Stage.WAITING, self._now)
        elif not entry.active:
            # With a verdict, its signal is on the way, and it must not seem to have succeeded.
            if isinstance(news, Waiting) and self._verdict is None:
                self._hub.send(entry.worker.id, protocol.Leave("the job goes on without it"))
                if not entry.excused:
                    self._expel(entry, "was dropped by the others", self._grace)
        elif isinstance(news, Waiting):
            entry.enter(Stage.WAITING, self._now)
        elif isinstance(news, Ping):
            entry.pinged_at, entry.answered_at = math.inf, self._now
        elif isinstance(news, Joined) and news.generation == generations.seat.number:
            if generations.join(entry, self._now) and generations.resets:
                self._announce_reset(len(generations.seat.workers))
        elif isinstance(news, Shrank):
            dropped = generations.shrink(news, self._now)
            for each in dropped or ():
                # One that is on its way out should get to say why.
                waits = each.stage is Stage.WAITING
                self._staff.show_out(each, self._now, self._time_to_exit(each))
                if waits:
                    self._on_news(each, Waiting())
            if dropped is not None and news.going_on:
                self._announce_reset(len(news.ranks))

    def _left_to_meet(self, entry: Entry) -> bool:
        """A death at the commit that announces a meeting can send only some of the ranks to it."""
        dropped = entry.stage is Stage.LEAVING and not entry.excused
        is_to_come = self._announced == entry.generation == self._generations.seat.number
        return dropped and is_to_come and self._verdict is None

    def _time_to_exit(self, entry: Entry) -> float:
        return SETTLE_SECONDS + (self._grace if entry.worker.id in self._hub.exit_reports else 0)

    def _on_end(self, entry: Entry, event: ev.Ended) -> None:
        exit, generations = event.exit, self._generations
        if exit.code != 0 and not exit.lost:
            for each in self._roster.active():
                self._hub.send(each.worker.id, protocol.WorkerDied(exit.rank))
        if entry.excused or entry.stage is Stage.GONE:
            pass
        elif exit.code != 0:
            exit_report = self._hub.exit_reports.get(exit.rank)
            failure = failures.failure_of(
                exit, entry.worker.host, exit_report, event.printed, math.inf, entry.name
            )
            assert failure is not None
            self._lose(entry, failure, own_fault=exit.code > 0 and not exit.lost)
        elif entry.member or not generations.begun:
            generations.finishers.append(entry)
        else:
            self._say(f"{entry.name} on {entry.worker.host} exited, but the job goes on")
            self._staff.rest(entry.worker.host, self._now, aloud=True)
        self._staff.release(entry, self._now, self._grace)

    def _lose(self, entry: Entry, failure: WorkerFailure, *, own_fault: bool = True) -> None:
        if entry.rank is not None:
            failure = failure._replace(rank=entry.rank)
        # Rank 0 is the one that saves the result.
        self._latest_loss = Loss(entry.worker.id, failure, own_fault or entry.rank == 0)
        if entry.member or not self._generations.begun:
            self._generations.losses.append(self._latest_loss)
        entry.excused = True
        if self._verdict is None:
            self._say(failure.description.splitlines()[0])
            goes_on = any(each is not entry for each in self._roster.active())
            self._staff.rest(entry.worker.host, self._now, aloud=goes_on)
        if entry.active:
            self._staff.release(entry, self._now, self._grace)

    def _expel(self, entry: Entry, fate: str, grace: float = 0.0) -> None:
        text = f"{entry.name} on {entry.worker.host} {fate}"
        self._staff.show_out(entry, self._now, grace)
        failure = WorkerFailure(entry.worker.id, 1, text, (False, False, time.monotonic()))
        self._lose(entry, failure, own_fault=False)

    def _on_signal(self, event: Signalled) -> None:
        if event.number == signal.SIGTSTP:
            self._send(signal.SIGSTOP)
            self._starter.flush()
            signals.suspend_self()
            self._send(signal.SIGCONT)
        elif event.number in signals.PASSING:
            # One that is still starting has no handler yet, and would die of it.
            for entry in self._roster.members() or self._roster.active():
                self._starter.send(entry.worker, event.number)
        elif self._signal is None:
            self._signal = event
            reason = f"stopped by {signals.signal_name(event.number)}"
            self._end(Verdict(Cause.SIGNAL, reason, signal=event.number))
        elif event.time - self._signal.time > ECHO_SECONDS:
            self._send(signal.SIGKILL)

    def _send(self, number: int) -> None:
        for entry in self._roster.entries.values():
            self._starter.send(entry.worker, number)

    def _end_the_overdue(self) -> None:
        for entry in self._roster.at(Stage.LEAVING):
            if self._now >= entry.kill_at:
                if not entry.excused:
                    self._expel(entry, "was dropped by the others, and killed")
                self._staff.release(entry, self._now)

    def _decide(self) -> None:
        roster, generations = self._roster, self._generations
        self._dismiss_the_unwanted()
        self._look_for_the_missing()
        self._hiring |= sum(roster.hosts.values()) >= self._limits.n
        over = generations.begun and not roster.members()
        if self._hiring and not generations.finishers and not over:
            # Until a worker has reached init, the fault is more likely the command's.
            works = generations.begun or bool(roster.at(Stage.WAITING))
            self._staff.hire(self._now, second_chances=works)
        if over or (not roster.active() and (generations.finishers or generations.losses)):
            if not any(entry.member for entry in roster.at(Stage.LEAVING)):
                self._end(self._conclusion())
        elif generations.exhausted and generations.waiting_since() < math.inf:
            reason = f"the job needs another reset, and its limit is {self._limits.reset_limit}"
            self._end(Verdict(Cause.RESET_LIMIT, reason))
        elif seat := generations.convene(self._now):
            self._hub.start_generation(seat)
            self._said_short = False
        else:
            self._ask_to_meet()
            self._mind_the_minimum()

    def _dismiss_the_unwanted(self) -> None:
        roster, generations = self._roster, self._generations
        members, finished = roster.members(), generations.begun and generations.finishers
        for entry in roster.newcomers(Stage.STARTING, Stage.WAITING):
            if finished or not roster.wanted(entry):
                reason = "training has finished" if finished else "its host was removed"
                self._staff.dismiss(entry, reason, self._now, self._grace)
        if finished or generations.awaited():
            return
        # If none is wanted, the oldest stays until it has handed on the state.
        for entry in members[not any(map(roster.wanted, members)) :]:
            if entry.stage is Stage.WAITING and not roster.wanted(entry):
                self._say(f"{entry.name} leaves, as its slot on {entry.worker.host} was removed")
                self._staff.dismiss(entry, "its host was removed", self._now, self._grace)

    def _look_for_the_missing(self) -> None:
        """End those who keep the others waiting, and are frozen or never come."""
        generations, timeout = self._generations, self._limits.timeout
        deadline = self._settings.heartbeat_timeout
        for entry in generations.awaited():
            if self._now - entry.pinged_at >= deadline:
                self._expel(entry, f"gave no sign of life for {deadline:g} s, and was killed")
            elif self._now - max(entry.since, generations.waiting_since()) >= timeout:
                self._expel(entry, f"kept the others waiting for {timeout:g} s, and was killed")
            elif entry.pinged_at == math.inf and self._now - entry.answered_at >= deadline / 4:
                entry.pinged_at = self._now
                self._hub.send(entry.worker.id, protocol.Ping())
        for entry in self._roster.at(Stage.STARTING) if generations.begun else ():
            if self._now - entry.since >= (limit := max(timeout, self._limits.start_timeout)):
                self._expel(entry, f"did not reach init within {limit:g} s, and was killed")

    def _ask_to_meet(self) -> None:
        seat = self._generations.seat
        if self._announced < seat.number and self._generations.change_is_due(self._now):
            self._announced = seat.number
            for worker in seat.workers:
                self._hub.send(worker, protocol.HostsChanged())

    def _mind_the_minimum(self) -> None:
        roster, generations, limits = self._roster, self._generations, self._limits
        if not self._hiring or not roster.active():
            since, slots = 0.0, sum(roster.hosts.values())
            shortage = f"the hosts have {slots} of the {limits.n} slots that the job starts with"
            known = bool(roster.hosts) or self._discovery_trouble is not None
        elif not generations.awaited() and (count := len(generations.ready())) < generations.needed:
            since = generations.waiting_since()
            shortage = f"the job has {count} of the {generations.needed} workers that it needs"
            known = generations.begun or len(roster.active()) < generations.needed
        else:
            return
        if self._now - since >= limits.timeout:
            reason = f"{shortage}, and has waited for {limits.timeout:g} s"
            if self._discovery_trouble is not None:
                reason += f" ({self._discovery_trouble})"
            self._end(Verdict(Cause.TOO_FEW, reason))
        elif known and since < math.inf and not self._said_short:
            self._said_short = True
            self._say(f"{shortage}, and waits up to {limits.timeout:g} s for more")

    def _conclusion(self) -> Verdict:
        """Judge a job that has no member left."""
        generations = self._generations
        finishers = sorted(generations.finishers, key=lambda e: (e.rank or 0, e.worker.id))
        losses = [loss for loss in generations.losses if loss.decisive or not finishers]
        if losses or not finishers:
            first = min(losses, key=lambda loss: loss.failure.precedence, default=self._latest_loss)
            reason = "" if finishers else "no worker is left to carry on"
            return Verdict(Cause.FAILURE, reason, first)
        reason = f"finished with {counted(len(finishers), 'rank')}"
        reason += f" after {counted(generations.resets, 'reset')}"
        eventful = generations.resets or self._latest_loss is not None
        workers = [entry.worker.id for entry in finishers]
        return Verdict(Cause.FINISHED, reason if eventful else "", finishers=workers)

    def _end(self, verdict: Verdict) -> None:
        if self._verdict is not None:
            return
        self._verdict = verdict
        for entry in self._roster.active():
            if verdict.cause is Cause.FINISHED:
                self._staff.dismiss(entry, "training has finished", self._now, self._grace)
            else:
                entry.excused = True
                self._starter.send(entry.worker, verdict.signal or signal.SIGTERM)
                self._staff.release(entry, self._now, self._grace)

    def _announce_reset(self, size: int) -> None:
        self._say(f"reset {self._generations.resets}: going on with {counted(size, 'rank')}")

    def _say(self, text: str) -> None:
        if self._settings.log_level != "error":
            say([text])
