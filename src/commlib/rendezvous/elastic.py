"""An elastic worker's connection to its driver. docs/elastic.md describes the job."""

import os
import queue
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from commlib._rpc import Channel, Endpoint, Message, Server, dial
from commlib._rpc.client import Unreachable
from commlib.errors import CommError
from commlib.rendezvous import elastic_protocol as protocol
from commlib.rendezvous import exit_report, variables
from commlib.rendezvous.client import RendezvousClient, ServerKind, closed_on_error
from commlib.rendezvous.elastic_protocol import Generation
from commlib.rendezvous.interface import Rendezvous
from commlib.rendezvous.protocol import Hello
from commlib.rendezvous.secret import job_key
from commlib.rendezvous.single import SingleRank
from commlib.settings import Settings

_T = TypeVar("_T")

# A signal that lands on another thread does not wake this one, so no sleep is long.
_POLL_SECONDS = 0.2
_DIALS = 3
# How often the very same workers may fail to form a generation. New workers give up first, so that
# one with a bad network cannot end the job.
_NEW_WORKERS_TRIES, _SURVIVORS_TRIES = 2, 4
_KEEPALIVE = ((socket.TCP_KEEPIDLE, 60), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 12))


class Removed(SystemExit):
    """This process is no longer part of the job. Left uncaught, it exits with status 0."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(0)
        self.reason = reason


class DriverConnection:
    """It connects at the first `join`, and from then on a thread listens to the driver."""

    def __init__(self, worker: int, slot: int) -> None:
        self.worker = worker
        """This process's number, which no other process of the job ever has."""
        self.slot = slot
        """Its place on its host. Unlike a communicator's local rank, it never changes."""
        self.changed = False
        """Whether a new generation is due. The ranks learn it at slightly different times."""
        self._generation = Generation(0, [worker], 0, 1, None)
        self._shrinks = 0
        self._dead: set[int] = set()
        self._on_death: Callable[[int], object] | None = None
        self._answers: queue.SimpleQueue[Generation | BaseException] = queue.SimpleQueue()
        self._final_error: BaseException | None = None
        self._channel: Channel | None = None

    @property
    def survivors(self) -> int:
        """The ranks below this were members before the latest generation."""
        return self._generation.survivors

    @property
    def workers(self) -> list[int]:
        """Those of the latest generation."""
        return self._generation.workers

    def report(self, members: Iterable[int]) -> bool:
        """After a shrink, say which ranks of the latest `init` are left. This never waits.

        Return whether they may carry on. If not, they close their communicator and join again.
        """
        if self._channel is None:  # in a job that has started through torch.distributed
            self._register(job_key(Settings.load()))
        current, ranks = self._generation, list(members)
        self._shrinks += 1
        within_limit = current.resets_left is None or self._shrinks <= current.resets_left
        going_on = within_limit and len(ranks) >= current.min_size
        self._send(protocol.Shrank(current.number, ranks, self._shrinks, going_on))
        return going_on

    def join(self, settings: Settings, connect: Callable[[Rendezvous], _T]) -> _T:
        """Wait for the next generation, and return what `connect` makes of it."""
        key = job_key(settings)
        if self._channel is None:
            self._register(key)
        failures: list[list[int]] = []
        while True:
            current = self._await_generation()
            try:
                made = connect(self._rendezvous(current, key, settings))
            except CommError:
                failures.append(current.workers)
                is_survivor = self.worker in current.workers[: current.survivors]
                tries = _SURVIVORS_TRIES if is_survivor else _NEW_WORKERS_TRIES
                if failures.count(current.workers) == tries:
                    raise
            else:
                self._send(protocol.Joined(current.number))
                return made

    def watch(self, on_death: Callable[[int], object]) -> None:
        """Until the next `join`, pass on the rank of each process that the driver saw end."""
        self._on_death = on_death
        self._report_deaths(self._dead.copy())

    def close(self) -> None:
        if self._channel is not None:
            with suppress(OSError):
                self._channel.socket.shutdown(socket.SHUT_RDWR)

    def _register(self, key: bytes) -> None:
        self._channel = channel = _dial_driver(key)
        self._driver = Endpoint(*channel.socket.getpeername()[:2])
        # A wait below the minimum has no limit on this side, so a vanished driver must be noticed.
        channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE:
            channel.socket.setsockopt(socket.IPPROTO_TCP, option, value)
        exit_report.send_at_exit(self.worker, self._driver, key)
        self._server = Server(self._on_message, self._on_close)
        self._server.attach(channel).send(protocol.Register(self.worker))

    def _await_generation(self) -> Generation:
        self._on_death = None
        self._send(protocol.Waiting())
        while self._final_error is None:
            with suppress(queue.Empty):
                answer = self._answers.get(timeout=_POLL_SECONDS)
                if isinstance(answer, Generation):
                    self._generation, self._shrinks = answer, 0
                    return answer
                self._final_error = answer
        raise self._final_error

    def _rendezvous(self, current: Generation, key: bytes, settings: Settings) -> Rendezvous:
        if len(current.workers) == 1:
            return SingleRank()
        hello = Hello(current.workers.index(self.worker), len(current.workers), current.number)
        with closed_on_error(RendezvousClient(hello, key, settings)) as client:
            client.connect([self._driver], ServerKind.LAUNCHER)
        return client

    def _send(self, message: Message) -> None:
        if self._channel is not None:
            self._channel.send(message)

    def _on_message(self, channel: Channel, message: Message) -> None:
        match message:
            case Generation():
                self.changed = False
                self._answers.put(message)
            case protocol.Leave(reason):
                self._answers.put(Removed(reason))
            case protocol.HostsChanged():
                self.changed = True
            case protocol.WorkerDied(worker):
                self._dead.add(worker)
                self._report_deaths({worker})
            case protocol.Ping():
                channel.send(message)

    def _on_close(self, channel: Channel) -> None:
        lost = f"the connection to the elastic job's driver is lost: {channel.error}"
        self._answers.put(CommError(lost))
        self._server.close()

    def _report_deaths(self, workers: set[int]) -> None:
        current, on_death = self._generation, self._on_death
        for rank, worker in enumerate(current.workers):
            if on_death is not None and worker in workers:
                on_death(rank)


_connections: dict[tuple[int, str | None, int], DriverConnection] = {}


def connection() -> DriverConnection | None:
    """Return this process's connection to the driver, or None if its job is not elastic."""
    if (worker := variables.worker()) is None:
        return None
    # A fork does not share it, and a process of Ray's or Spark's may serve one job after another.
    identity = os.getpid(), variables.text(variables.LAUNCHER), worker
    if identity not in _connections:
        _connections[identity] = DriverConnection(worker, variables.integer("LOCAL_RANK", 0))
    return _connections[identity]


def _dial_driver(key: bytes) -> Channel:
    for _ in range(_DIALS):  # When hundreds connect at once, the server drops some.
        try:
            return dial(variables.launcher_endpoints(), key)
        except Unreachable as error:
            tried = str(error)
    raise CommError(
        f"the elastic job's driver is gone, or {socket.gethostname()} has no route to it ({tried})."
        f" If this process is not one of its workers, unset {variables.WORKER}."
    )
