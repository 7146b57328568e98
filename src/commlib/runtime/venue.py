"""The driver's side of a job whose processes a cluster manager started, as Ray and Spark do.

    with Venue(n) as venue:                      # on the driver
        ...                                      # start n workers, each with venue.ticket
        while ...:                               # they run
            venue.check()

    with Seat(ticket, index) as seat:            # on each worker
        return seat.rank, seat.run(fn)

Results go back the manager's way. Failures come over each worker's own line to the driver, since a
manager keeps only one of them, and often not the cause.
"""

import os
import pickle
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Self

from commlib._util.deadline import Deadline
from commlib.errors import CommTimeoutError
from commlib.rendezvous import network
from commlib.rendezvous.secret import new_secret
from commlib.rendezvous.server import RendezvousServer
from commlib.runtime import addresses, environment
from commlib.runtime.execution import listen
from commlib.runtime.job import DEFAULT_START_TIMEOUT, Job
from commlib.runtime.layout import Share
from commlib.runtime.limits import allow_files
from commlib.runtime.old_channel import Channel, Frame, Kind
from commlib.runtime.old_server import Server
from commlib.runtime.seat import Arrival, Ticket
from commlib.runtime.setbacks import Inquiry, Setback

# The manager looks after Python and its paths.
_FORWARDED = ("COMMLIB_", "HOROVOD_", "NCCL_", "UCX_")


class Venue:
    """Where `n` workers get their ranks and meet. They get `env`, and the driver's settings.

    With `local`, all of them will be on this host, so only loopback is listened on.
    """

    def __init__(
        self,
        n: int,
        *,
        env: Mapping[str, str] | None = None,
        start_timeout: float = DEFAULT_START_TIMEOUT,
        local: bool = False,
    ) -> None:
        job = Job(n=n, command=(), env=env or {}, start_timeout=start_timeout)
        settings = job.settings()
        self.ranks: dict[int, int] = {}
        """The rank of each index, once all have come."""
        self.workers: dict[int, str] = {}
        """How a message names each rank, once all have come."""
        self._size = n
        self._env = shared_variables(job.env)
        self._arrivals: dict[Channel, Arrival] = {}
        self._inquiry = Inquiry({})
        self._lock = threading.Lock()
        self._deadline = Deadline(start_timeout)

        allow_files(n)
        secret = settings.secret or new_secret()
        with ExitStack() as stack:
            meeting, endpoints = listen(settings, remote=not local, local=True)
            stack.enter_context(meeting)
            own = [each.host for each in endpoints]
            desk = stack.enter_context(network.listen_for_hosts(own, settings.ports))
            request = addresses.JoinToken(endpoints, secret, settings.interface, settings.ports)
            self.ticket = Ticket(request, desk.getsockname()[1], start_timeout)
            self._hub = RendezvousServer(meeting, os.fsencode(secret), n)
            self._hub.serve_job()
            stack.callback(self._hub.close)
            self._desk = Server(desk, os.fsencode(secret), self._on_frame, self._on_close)
            self._desk.accepting = True
            self._desk.start()
            stack.callback(self._desk.close)
            self._held = stack.pop_all()

    def check(self, *, final: bool = False) -> None:
        """Raise the first failure as a RankError once it is known, or CommTimeoutError if workers
        are missing at the start timeout. With `final`, what is known must do.

        It waits only at that timeout, for the desk's thread to hear those who have just come.
        """
        if not self._deadline.poll_interval():
            while not (self.workers or self._deadline.expired):
                self._deadline.pause(0.01)
        with self._lock:
            if error := self._inquiry.verdict(final=final):
                raise error
            if not self.workers and self._deadline.expired:
                raise CommTimeoutError(
                    f"only {len(self._arrivals)} of {self._size} workers started within "
                    f"{self._deadline.timeout:g} s"
                )

    def close(self) -> None:
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _on_frame(self, line: Channel, frame: Frame) -> None:
        with self._lock:
            if frame.kind is Kind.HELLO:
                self._admit(line, Arrival(**frame.fields))
            else:
                self._inquiry.hear(self._rank_on(line), pickle.loads(frame.payload))
                line.send_fields(Kind.WELCOME)

    def _on_close(self, line: Channel) -> None:
        with self._lock:
            if self.workers and line in self._arrivals:
                self._inquiry.hear(self._rank_on(line), Setback("died"))
                self._hub.report_exit(self._rank_on(line))
            self._arrivals.pop(line, None)

    def _rank_on(self, line: Channel) -> int:
        return self.ranks[self._arrivals[line].number]

    def _admit(self, line: Channel, arrival: Arrival) -> None:
        if self.workers or any(each.number == arrival.number for each in self._arrivals.values()):
            raise ValueError("the seat is taken")  # The server hangs up.
        self._arrivals[line] = arrival
        if len(self._arrivals) < self._size:
            return
        seats = _seats(list(self._arrivals.values()))
        self.ranks = {each.number: rank for rank, (each, _) in enumerate(seats)}
        self.workers = {
            rank: f"rank {rank} on {each.host} (pid {each.pid})"
            for rank, (each, _) in enumerate(seats)
        }
        self._inquiry = Inquiry(self.workers)
        first = seats[0][0]
        shared = {"MASTER_ADDR": first.address, "MASTER_PORT": str(first.spare_port), **self._env}
        for each in self._arrivals:
            each.send_fields(Kind.START, **shared | seats[self._rank_on(each)][1])


def shared_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the driver's settings with `env` over them, less the secret."""
    own = {k: v for k, v in environment.forwarded(()).items() if k.startswith(_FORWARDED)}
    return {name: value for name, value in {**own, **env}.items() if name != environment.SECRET}


def _seats(arrivals: Sequence[Arrival]) -> list[tuple[Arrival, dict[str, str]]]:
    """Return the workers in the order of their ranks, machine by machine, with their variables."""
    machines: dict[str, list[Arrival]] = {}
    for arrival in sorted(arrivals):
        machines.setdefault(arrival.machine, []).append(arrival)
    layout: list[Share] = []
    for crew in machines.values():
        first = layout[-1].ranks.stop if layout else 0
        layout.append(Share(crew[0].host, range(first, first + len(crew)), remote=True))
    places = environment.places(layout)
    seats = []
    for share, crew in zip(layout, machines.values(), strict=True):
        # NCCL reaches a neighbour's GPU directly only if it can see it.
        visible = ",".join(dict.fromkeys(gpu for each in crew for gpu in each.gpus))
        gpus = {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
        seats += [(each, places[rank] | gpus) for rank, each in zip(share.ranks, crew, strict=True)]
    return seats
