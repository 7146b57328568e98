"""The launcher's own workers: processes of this host, or of another behind ssh."""

import queue
import signal
import socket
import threading
from contextlib import ExitStack
from typing import NamedTuple

from commlib._util.deadline import Deadline
from commlib.errors import CommError
from commlib.rendezvous import variables
from commlib.runtime import addresses, environment, sessions, signals
from commlib.runtime.call import Call
from commlib.runtime.crew import agent_script, await_flush
from commlib.runtime.elastic.events import Ended, Events, NotStarted, Released
from commlib.runtime.elastic.roster import Worker
from commlib.runtime.events import HOST_TROUBLE, Event, Exit, HostFailed, HostReady
from commlib.runtime.execution import open_copies
from commlib.runtime.job import Job
from commlib.runtime.layout import Share
from commlib.runtime.limits import allow_files
from commlib.runtime.order import Order
from commlib.runtime.ranks import LocalRanks, why_not_started
from commlib.runtime.relay import OutputRelay
from commlib.runtime.remote import RemoteHost
from commlib.runtime.watchdog import Watchdog

_LEFTOVER_NAP = 0.02


class Site(NamedTuple):
    """What the workers of a job have in common."""

    job: Job
    request: addresses.JoinToken
    events: Events
    relay: OutputRelay
    call: Call | None
    watchdog: Watchdog


class _Signal(NamedTuple):
    number: int


class _Resize(NamedTuple):
    width: int


class _Release(NamedTuple):
    grace: float


class Processes:
    """The driver's Starter. Each worker has a thread, and on another host an agent, to itself."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._tenders: dict[int, _Tender] = {}

    def start(self, worker: Worker, width: int) -> None:
        self._tenders = {key: each for key, each in self._tenders.items() if each.is_alive()}
        allow_files(2 * len(self._tenders))
        neighbours = [each for each in self._tenders.values() if each.worker.host == worker.host]
        width = max([width, *(each.width for each in neighbours)])
        for each in neighbours:
            if each.width < width:
                each.width = width
                each.inbox.put(_Resize(width))
        self._tenders[worker.id] = _Tender(worker, width, self._site)
        self._tenders[worker.id].start()

    def send(self, worker: Worker, number: int) -> None:
        if tender := self._tenders.get(worker.id):
            tender.inbox.put(_Signal(number))

    def flush(self) -> None:
        await_flush(lambda: any(each.has_unsent() for each in self._tenders.values()))

    def release(self, worker: Worker, grace: float) -> None:
        self._tenders[worker.id].inbox.put(_Release(grace))

    def close(self) -> None:
        """Kill whatever is left, which is nothing unless the driver has raised."""
        for tender in self._tenders.values():
            tender.inbox.put(_Release(0))
        for tender in self._tenders.values():
            tender.join()


class _Tender(threading.Thread):
    def __init__(self, worker: Worker, width: int, site: Site) -> None:
        super().__init__(name="commlib-worker", daemon=True)
        self.worker = worker
        self.width = width
        self.inbox: queue.SimpleQueue[Event | _Signal | _Resize | _Release] = queue.SimpleQueue()
        self._site = site
        self._ranks: LocalRanks | RemoteHost | None = None
        self._stopped = False
        self._release: _Release | None = None

    def has_unsent(self) -> bool:
        remote = isinstance(self._ranks, RemoteHost) and self._ranks.has_unsent()
        return self.is_alive() and (remote or not self.inbox.empty())

    def run(self) -> None:
        try:
            with ExitStack() as stack:
                self._begin(stack)
                while self._release is None:
                    self._take(None)
                self._wind_down(self._release.grace)
        finally:
            self._site.events.put(Released(self.worker.id))

    def _begin(self, stack: ExitStack) -> None:
        job, number = self._site.job, self.worker.id
        try:
            self._site.relay.add(number, open_copies(job, number))
            stack.callback(self._site.relay.retire, number)
            if self._site.call is not None:
                self._site.call.add(number)
            if self.worker.host == socket.gethostname():
                self._start_here(stack)
            else:
                self._start_there(stack)
        except OSError as error:
            self._fail(*why_not_started(error, job.command[0]))
        except CommError as error:
            self._fail(str(error), HOST_TROUBLE)

    def _start_here(self, stack: ExitStack) -> None:
        self._ranks = ranks = LocalRanks(self.inbox.put)
        stack.callback(ranks.close)
        order = self._order({}, self._site.request.hub[0].host)
        ranks.start(order, self._site.relay.open_pipes, self._site.call)

    def _start_there(self, stack: ExitStack) -> None:
        job, request, _, relay, call, watchdog = self._site
        script, name = agent_script(job.ssh), self.worker.host
        share = Share(name, range(self.worker.id, self.worker.id + 1), remote=True)
        host = RemoteHost(share, self.inbox.put, relay, call, job.settings().heartbeat_timeout)
        host.connect(job.ssh.argv(name), script, request, watchdog)
        self._ranks = host
        stack.callback(self._hang_up, host)
        deadline = Deadline(job.start_timeout)
        while host.route is None and self._release is None:
            if deadline.expired:
                return self._fail(host.why_late(job.start_timeout), HOST_TROUBLE)
            self._take(deadline.poll_interval())
        if host.route is not None and self._release is None and not self._stopped:
            host.start(self._order(environment.forwarded(job.forward), host.route.hub_address))

    def _hang_up(self, host: RemoteHost) -> None:
        host.finish()
        host.join()
        sessions.kill(host.sessions)
        for session in host.sessions:
            self._site.watchdog.forget(session)
        host.close()

    def _order(self, forwarded: dict[str, str], hub_address: str) -> Order:
        job, worker = self._site.job, self.worker
        hub = self._site.request.hub[0]._replace(host=hub_address)
        own = worker.env | {variables.LAUNCHER: str(hub)}
        env = forwarded | dict(job.env) | own
        return Order(list(job.command), env, {worker.id: {}}, job.bind, (worker.slot, self.width))

    def _take(self, seconds: float | None) -> None:
        try:
            message = self.inbox.get(timeout=seconds)
        except queue.Empty:
            return
        if isinstance(message, Exit):
            printed = self._site.relay.exception(message.rank)
            self._site.events.put(Ended(message, printed))
        elif isinstance(message, HostFailed):
            self._fail(message.message, message.status)
        elif isinstance(message, _Release):
            self._release = self._release or message
        elif self._ranks is None or isinstance(message, HostReady):
            pass
        elif isinstance(message, _Signal):
            self._stopped |= message.number in (*signals.STOPPING, signal.SIGKILL)
            self._ranks.send(message.number)
        elif isinstance(message, _Resize) and self._site.job.bind:
            self._ranks.rebind(self.worker.slot, message.width)

    def _wind_down(self, grace: float) -> None:
        # A wrapper script dies at once, but the rank behind it is owed its grace.
        deadline = Deadline(grace)
        if self._ranks is not None and grace and self._ranks.any_alive():
            if not self._stopped:
                self._ranks.send(signal.SIGTERM)
            self._ranks.send(signal.SIGCONT)  # A stopped process acts on no other signal.
            while self._ranks.any_alive() and not deadline.expired:
                self._take(_LEFTOVER_NAP)

    def _fail(self, message: str, status: int) -> None:
        self._site.events.put(NotStarted(self.worker.id, message, status))
