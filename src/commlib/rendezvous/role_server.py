"""A rendezvous server at which parameter servers wait for an `init` of the workers."""

import socket
import threading

from commlib._rpc import Channel, Message
from commlib.rendezvous.protocol import Failure, Hello, Present, ServerHello
from commlib.rendezvous.round import Round
from commlib.rendezvous.server import RendezvousServer


class RoleServer(RendezvousServer):
    """Parameter servers get the ranks after the workers', in rounds whose workers ask for them.

    The first worker of each round sets its size.
    """

    def __init__(self, listener: socket.socket, key: bytes, size: int = 1) -> None:
        super().__init__(listener, key, size)
        self.abandoned = threading.Event()
        """Set when the last process that sent `Present` has ended."""
        self._present: set[Channel] = set()
        self._waiting: dict[Channel, int | None] = {}  # each server, and the rank that it wants
        self._workers = self._servers = 0

    def _on_message(self, channel: Channel, message: Message) -> None:
        match message:
            case Present():
                self._present.add(channel)
            case ServerHello(rank):
                self._waiting[channel] = rank
            case Hello(rank, size, _, servers):
                self._on_worker(channel, rank, size, servers)
            case _:
                return super()._on_message(channel, message)
        self._admit_servers()

    def _on_worker(self, channel: Channel, rank: int, workers: int, servers: int) -> None:
        assert self._open is not None
        if not self._open.members:
            self._workers, self._servers, self._size = workers, servers, workers + servers
            self._open = Round(self._size)
        if (workers, servers) == (self._workers, self._servers):
            return self._on_hello(channel, rank, self._size)
        failure = Failure(
            "other",
            f"the ranks disagree on the job: rank {rank} expects {workers} workers and {servers} "
            f"servers, and rank {min(self._open.members)} expects {self._workers} and "
            f"{self._servers}",
        )
        self._fail(self._open, failure)
        channel.send(failure)

    def _admit_servers(self) -> None:
        for channel, wanted in list(self._waiting.items()):
            if not (self._open and self._open.members):
                return
            if free := [rank for rank in self._open.missing() if rank >= self._workers]:
                del self._waiting[channel]
                self._on_hello(channel, wanted if wanted in free else free[0], self._size)

    def _on_close(self, channel: Channel) -> None:
        self._waiting.pop(channel, None)
        if self._present == {channel}:
            self.abandoned.set()
        self._present.discard(channel)
        super()._on_close(channel)

    def _hint(self) -> str:
        which = f" (the servers' ranks start at {self._workers})" if self._servers else ""
        return which + super()._hint()
