"""A worker's line to the driver of an elastic job. docs/elastic-launch.md describes the job."""

import os
import queue
import select
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from commlib.errors import CommError
from commlib.rendezvous import exit_report, variables
from commlib.rendezvous.channel import Channel, Frame, Kind
from commlib.rendezvous.client import RendezvousClient, ServerKind, closed_on_error
from commlib.rendezvous.dial import Unreachable, dial
from commlib.rendezvous.interface import Rendezvous
from commlib.rendezvous.network import Endpoint
from commlib.rendezvous.secret import job_key
from commlib.rendezvous.single import SingleRank
from commlib.settings import Settings

_T = TypeVar("_T")

# A signal that lands on another thread does not wake this one, so no sleep is long.
_NAP = 0.2
_DIALS = 3
# Meetings of the very same workers that may fail. Newcomers give up first, so that one with a bad
# network cannot end the job.
_NEWCOMERS_TRIES, _VETERANS_TRIES = 2, 4
_KEEPALIVE = ((socket.TCP_KEEPIDLE, 60), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 12))


class Removed(SystemExit):
    """This process is no longer part of the job. Left uncaught, it exits with status 0."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(0)
        self.reason = reason


class Generation(NamedTuple):
    generation: int
    workers: list[int]
    """In rank order."""
    veterans: int
    min_size: int
    resets_left: int | None


class DriverConnection:
    """It connects at the first meeting, and from then on a thread listens to the driver."""

    def __init__(self, worker: int, slot: int) -> None:
        self.worker = worker
        """This process's number, which no other process of the job ever has."""
        self.slot = slot
        """Its place on its host. Unlike a communicator's local rank, it never changes."""
        self.changed = False
        """Whether the ranks should meet again. They learn it at slightly different times."""
        self._seat = Generation(0, [worker], 0, 1, None)
        self._shrinks = 0
        self._dead: set[int] = set()
        self._on_death: Callable[[int], object] | None = None
        self._answers: queue.SimpleQueue[Generation | BaseException] = queue.SimpleQueue()
        self._last_word: BaseException | None = None
        self._channel: Channel | None = None
        self._lock = threading.Lock()

    @property
    def veterans(self) -> int:
        """The ranks below this were members before the latest meeting."""
        return self._seat.veterans

    @property
    def workers(self) -> list[int]:
        """Those of the latest meeting."""
        return self._seat.workers

    def report(self, members: Iterable[int]) -> bool:
        """After a shrink, say who is left, by their ranks at `init`. This never waits.

        Return whether they may carry on. If not, they close their communicator and meet.
        """
        seat, ranks = self._seat, list(members)
        self._shrinks += 1
        within_limit = seat.resets_left is None or self._shrinks <= seat.resets_left
        going_on = within_limit and len(ranks) >= seat.min_size
        self._send(
            Kind.REPORT,
            generation=seat.generation,
            ranks=ranks,
            shrinks=self._shrinks,
            going_on=going_on,
        )
        return going_on

    def meet(self, settings: Settings, connect: Callable[[Rendezvous], _T]) -> _T:
        """Wait for the next generation, and return what `connect` makes of it."""
        key = job_key(settings)
        if self._channel is None:
            self._enrol(key)
        failures: list[list[int]] = []
        while True:
            seat = self._await_seat()
            try:
                made = connect(self._visit(seat, key, settings))
            except CommError:
                failures.append(seat.workers)
                veteran = self.worker in seat.workers[: seat.veterans]
                tries = _VETERANS_TRIES if veteran else _NEWCOMERS_TRIES
                if failures.count(seat.workers) == tries:
                    raise
            else:
                self._send(Kind.JOINED, generation=seat.generation)
                return made

    def watch(self, on_death: Callable[[int], object]) -> None:
        """Until the next meeting, pass on the rank of each process that the driver saw end."""
        self._on_death = on_death
        self._tell_deaths(self._dead.copy())

    def close(self) -> None:
        if self._channel is not None:
            with suppress(OSError):
                self._channel.socket.shutdown(socket.SHUT_RDWR)

    def _enrol(self, key: bytes) -> None:
        self._channel = channel = _call(key)
        self._hub = Endpoint(*channel.socket.getpeername()[:2])
        # A wait below the minimum has no limit on this side, so a vanished driver must show.
        channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE:
            channel.socket.setsockopt(socket.IPPROTO_TCP, option, value)
        exit_report.send_at_exit(self.worker, self._hub, key)
        self._send(Kind.ENROL, worker=self.worker)
        threading.Thread(
            target=self._listen, args=[channel], name="commlib-line", daemon=True
        ).start()

    def _await_seat(self) -> Generation:
        self._on_death = None
        self._send(Kind.MEET)
        while self._last_word is None:
            with suppress(queue.Empty):
                answer = self._answers.get(timeout=_NAP)
                if isinstance(answer, Generation):
                    self._seat, self._shrinks = answer, 0
                    return answer
                self._last_word = answer
        raise self._last_word

    def _visit(self, seat: Generation, key: bytes, settings: Settings) -> Rendezvous:
        if len(seat.workers) == 1:
            return SingleRank()
        rank, size = seat.workers.index(self.worker), len(seat.workers)
        with closed_on_error(
            RendezvousClient(rank, size, key, settings, seat.generation)
        ) as member:
            member.connect([self._hub], ServerKind.LAUNCHER)
        return member

    def _send(self, kind: Kind, /, **fields: object) -> None:
        if self._channel is not None:
            with self._lock:
                self._channel.send_fields(kind, **fields)

    def _listen(self, channel: Channel) -> None:
        poller = select.poll()
        try:
            while True:
                while (frame := channel.receive()) is not None:
                    self._hear(frame)
                poller.register(channel.socket, channel.events)
                poller.poll(1000)
                with self._lock:
                    channel.flush()
        except (OSError, ValueError) as error:
            self._answers.put(CommError(f"the line to the elastic job's driver is cut: {error}"))
        finally:
            with self._lock:
                channel.close()

    def _hear(self, frame: Frame) -> None:
        if frame.kind is Kind.SEAT:
            self.changed = False
            self._answers.put(Generation(**frame.fields))
        elif frame.kind is Kind.LEAVE:
            self._answers.put(Removed(frame.fields["reason"]))
        elif frame.kind is Kind.CHANGED:
            self.changed = True
        elif frame.kind is Kind.DEAD:
            self._dead.add(frame.fields["worker"])
            self._tell_deaths({frame.fields["worker"]})
        elif frame.kind is Kind.PING:
            self._send(Kind.PING)

    def _tell_deaths(self, workers: set[int]) -> None:
        seat, on_death = self._seat, self._on_death
        for rank, worker in enumerate(seat.workers):
            if on_death is not None and worker in workers:
                on_death(rank)


_lines: dict[tuple[int, str | None, int], DriverConnection] = {}


def connection() -> DriverConnection | None:
    """Return this process's line, or None if its job is not elastic."""
    if (worker := variables.worker()) is None:
        return None
    # A fork has no line, and a process of Ray's or Spark's may serve one job after another.
    identity = os.getpid(), variables.text(variables.LAUNCHER), worker
    if identity not in _lines:
        _lines[identity] = DriverConnection(worker, variables.integer("LOCAL_RANK", 0))
    return _lines[identity]


def _call(key: bytes) -> Channel:
    for _ in range(_DIALS):  # When hundreds call at once, the hub hangs up on some.
        try:
            return dial(variables.launcher_endpoints(), key, lambda: _NAP)
        except Unreachable as error:
            tried = str(error)
    raise CommError(
        f"the elastic job's driver is gone, or {socket.gethostname()} has no route to it ({tried})."
        f" If this process is not one of its workers, unset {variables.WORKER}."
    )
