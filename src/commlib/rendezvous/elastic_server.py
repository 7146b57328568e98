"""The rendezvous server of an elastic job: a connection to each worker, a round per generation."""

import socket
from collections.abc import Callable
from typing import NamedTuple

from commlib._rpc import Channel, Message, ProtocolError
from commlib.rendezvous.elastic_protocol import Generation, Joined, Ping, Register, Shrank, Waiting
from commlib.rendezvous.protocol import Failure, Hello
from commlib.rendezvous.round import Round
from commlib.rendezvous.server import RendezvousServer


class FromWorker(NamedTuple):
    worker: int
    message: Waiting | Ping | Joined | Shrank


class ElasticServer(RendezvousServer):
    """It decides nothing: `report` gets the workers' messages, on the server's thread."""

    def __init__(
        self, listener: socket.socket, key: bytes, report: Callable[[FromWorker], None]
    ) -> None:
        super().__init__(listener, key, 0)
        self._report = report
        self._generation = Generation(0, [], 0, 0, None)
        self._channels: dict[int, Channel] = {}
        self._workers: dict[Channel, int] = {}

    def send(self, worker: int, message: Message) -> None:
        """Send a message to a worker, if it has registered."""
        self._server.call(lambda: self._send(worker, message))

    def start_generation(self, generation: Generation) -> None:
        """Open a round for its workers, and tell them."""
        self._server.call(lambda: self._start_generation(generation))

    def report_exit(self, rank: int) -> None:
        """Fail any round that waits for the worker of this number."""
        self._server.call(lambda: self._fail_round_of(rank))

    def _send(self, worker: int, message: Message) -> None:
        if worker in self._channels:
            self._channels[worker].send(message)

    def _start_generation(self, generation: Generation) -> None:
        self._generation, self._size, self._first_exit = generation, len(generation.workers), None
        self._open = Round(self._size)
        for worker in generation.workers:
            self._send(worker, generation)

    def _fail_round_of(self, worker: int) -> None:
        if worker in self._generation.workers:
            self._on_exit(self._generation.workers.index(worker))

    def _on_message(self, channel: Channel, message: Message) -> None:
        match message:
            case Waiting() | Ping() | Joined() | Shrank() if channel in self._workers:
                if isinstance(message, Waiting):
                    self._fail_round_of(self._workers[channel])
                self._report(FromWorker(self._workers[channel], message))
            case Register(worker):
                if self._channels.setdefault(worker, channel) is not channel:
                    raise ProtocolError("a worker's child process registered as the worker")
                self._workers[channel] = worker
            case Hello(generation=number) if number != self._generation.number:
                channel.send(Failure("lost", "the generation started without this process"))
            case _:
                super()._on_message(channel, message)

    def _lost_in_init(self, rank: int) -> list[int]:
        return []  # A worker whose round fails waits for the next one.

    def _on_close(self, channel: Channel) -> None:
        if channel in self._workers:
            del self._channels[self._workers.pop(channel)]
        super()._on_close(channel)
