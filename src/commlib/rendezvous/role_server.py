"""A hub at which parameter servers wait, until the workers come to a meeting that needs them."""

import socket
import threading
from typing import Any

from commlib.errors import CommError
from commlib.rendezvous.channel import Channel, Frame, Kind
from commlib.rendezvous.client import RendezvousClient
from commlib.rendezvous.round import Round, send_failure
from commlib.rendezvous.server import RendezvousServer
from commlib.settings import Settings


class RoleServer(RendezvousServer):
    """Servers get the ranks after the workers'. A meeting of workers alone passes them by.

    It learns the size of each meeting from the first worker to come.
    """

    def __init__(self, listener: socket.socket, key: bytes, size: int = 1) -> None:
        super().__init__(listener, key, size)
        self.abandoned = threading.Event()
        """Set when the last of the processes that said they were present has ended."""
        self._present: set[Channel] = set()
        self._waiting: dict[Channel, int | None] = {}  # each server, and the rank that it wants
        self._workers = self._servers = 0

    def _on_frame(self, channel: Channel, frame: Frame) -> None:
        if frame.kind is not Kind.HELLO:
            return super()._on_frame(channel, frame)
        fields = frame.fields
        if fields.get("role") == "present":
            self._present.add(channel)
        elif fields.get("role") == "server":
            self._waiting[channel] = fields["rank"]
        else:
            servers = int(fields.get("servers", 0))
            self._on_worker(channel, int(fields["rank"]), int(fields["size"]), servers)
        self._seat_servers()

    def _on_worker(self, channel: Channel, rank: int, workers: int, servers: int) -> None:
        assert self._forming is not None
        if not self._forming.members:
            self._workers, self._servers, self._size = workers, servers, workers + servers
            self._forming = Round(self._size)
        if (workers, servers) == (self._workers, self._servers):
            return self._seat(channel, rank)
        error = CommError(
            f"the ranks disagree on the job: rank {rank} expects {workers} workers and {servers} "
            f"servers, and rank {min(self._forming.members)} expects {self._workers} and "
            f"{self._servers}"
        )
        self._fail(self._forming, error)
        send_failure(channel, error)

    def _seat_servers(self) -> None:
        for channel, wanted in list(self._waiting.items()):
            if not (self._forming and self._forming.members):
                return
            free = [rank for rank in self._forming.missing() if rank >= self._workers]
            if free:
                del self._waiting[channel]
                self._seat(channel, wanted if wanted in free else free[0])

    def _seat(self, channel: Channel, rank: int) -> None:
        if rank >= self._workers:
            channel.send_fields(Kind.WELCOME, rank=rank, size=self._size)
        self._on_hello(channel, rank, self._size)

    def _on_close(self, channel: Channel) -> None:
        self._waiting.pop(channel, None)
        if self._present == {channel}:
            self.abandoned.set()
        self._present.discard(channel)
        super()._on_close(channel)

    def _hint(self) -> str:
        which = f" (the servers' ranks start at {self._workers})" if self._servers else ""
        return which + super()._hint()


class RoleClient(RendezvousClient):
    """A worker or a server at a RoleServer, which `owner` runs."""

    def __init__(self, hello: dict[str, Any], key: bytes, settings: Settings, owner: str) -> None:
        """A server's rank and size are known only once `visit` has returned."""
        size = hello.get("size", 0) + hello.get("servers", 0)
        super().__init__(hello["rank"] or 0, size, key, settings)
        self._hello, self._owner = hello, owner

    @property
    def _host(self) -> str:
        return self._owner

    def _greet(self, channel: Channel) -> None:
        self._channel = channel
        self._resources.callback(channel.close)
        channel.send_fields(Kind.HELLO, **self._hello)

    def _receive(self) -> Frame | None:
        frame = super()._receive()
        if frame and frame.kind is Kind.WELCOME and (seat := frame.fields):
            self.rank, self.size = int(seat["rank"]), int(seat["size"])
        return frame
