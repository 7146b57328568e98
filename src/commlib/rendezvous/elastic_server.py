"""The hub of an elastic job: the other end of each worker's line, and a meeting a generation."""

import socket
import time
from collections.abc import Callable
from typing import NamedTuple

from commlib.errors import PeerLostError
from commlib.rendezvous.channel import Channel, Frame, Kind
from commlib.rendezvous.elastic import Generation
from commlib.rendezvous.exit_report import ExitReport
from commlib.rendezvous.round import Round, send_failure
from commlib.rendezvous.server import RendezvousServer


class Waits(NamedTuple):
    worker: int


class Answered(NamedTuple):
    worker: int


class Joined(NamedTuple):
    worker: int
    generation: int


class Shrank(NamedTuple):
    worker: int
    generation: int
    ranks: list[int]
    shrinks: int
    """How many this generation has had, with this one."""
    going_on: bool


News = Waits | Answered | Joined | Shrank


class ElasticServer(RendezvousServer):
    """It decides nothing: `report` gets what workers say, on the hub's thread."""

    def __init__(self, listener: socket.socket, key: bytes, report: Callable[[News], None]) -> None:
        super().__init__(listener, key, 0)
        self._report = report
        self._seat = Generation(0, [], 0, 0, None)
        self._lines: dict[int, Channel] = {}
        self._workers: dict[Channel, int] = {}

    def tell(self, worker: int, kind: Kind, /, **fields: object) -> None:
        """Send a frame to a worker, if it has a line."""
        self._server.call(lambda: self._tell(worker, kind, fields))

    def convene(self, seat: Generation) -> None:
        """Call a generation to its meeting."""
        self._server.call(lambda: self._convene(seat))

    def report_exit(self, rank: int) -> None:
        """Let no meeting wait for the worker of this number."""
        self._server.call(lambda: self._call_off(rank))

    def _tell(self, worker: int, kind: Kind, fields: dict[str, object]) -> None:
        if worker in self._lines:
            self._lines[worker].send_fields(kind, **fields)

    def _convene(self, seat: Generation) -> None:
        self._seat, self._size, self._exit = seat, len(seat.workers), None
        self._forming = Round(self._size)
        for worker in seat.workers:
            self._tell(worker, Kind.SEAT, seat._asdict())

    def _call_off(self, worker: int) -> None:
        if worker in self._seat.workers:
            self._on_exit(self._seat.workers.index(worker))

    def _on_frame(self, channel: Channel, frame: Frame) -> None:
        if channel in self._workers:
            self._on_line(self._workers[channel], frame)
        elif frame.kind is Kind.ENROL:
            worker = int(frame.fields["worker"])
            if self._lines.setdefault(worker, channel) is not channel:
                raise ValueError("a worker's child took itself for the worker")
            self._workers[channel] = worker
        elif frame.kind is Kind.FAREWELL:
            # By our own clock, since the driver may know nothing of the worker's.
            exit_report = ExitReport(**frame.fields)._replace(time=time.monotonic())
            self.exit_reports.setdefault(exit_report.rank, exit_report)
            self._server.drop(channel)
        elif frame.kind is Kind.HELLO and frame.fields["generation"] != self._seat.generation:
            send_failure(channel, PeerLostError("the meeting went ahead without this process"))
        else:
            super()._on_frame(channel, frame)

    def _on_line(self, worker: int, frame: Frame) -> None:
        if frame.kind is Kind.MEET:
            self._call_off(worker)
            self._report(Waits(worker))
        elif frame.kind is Kind.PING:
            self._report(Answered(worker))
        elif frame.kind is Kind.JOINED:
            self._report(Joined(worker, **frame.fields))
        elif frame.kind is Kind.REPORT:
            self._report(Shrank(worker, **frame.fields))
        else:
            raise ValueError(f"a line does not carry {frame.kind.name}")

    def _on_close(self, channel: Channel) -> None:
        if channel in self._workers:
            del self._lines[self._workers.pop(channel)]
        super()._on_close(channel)
