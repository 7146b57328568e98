"""The rendezvous server's record of one `init`: its ranks, and the allgather under way."""

import os

from commlib._rpc import Channel, keys
from commlib._rpc.message import encode
from commlib.rendezvous.network import is_within_host
from commlib.rendezvous.protocol import Failure, Parts, Start, Welcome


class Round:
    def __init__(self, size: int) -> None:
        self.members: dict[int, Channel] = {}
        self._failure: Failure | None = None
        self._size = size
        self._parts: dict[int, bytes] = {}
        self._one_host = True

    @property
    def full(self) -> bool:
        return len(self.members) == self._size

    def missing(self) -> list[int]:
        """Return the ranks that the others are waiting for."""
        present = self._parts if self.full else self.members
        return [rank for rank in range(self._size) if rank not in present]

    def lost_by(self, rank: int) -> list[int]:
        """Return the ranks of the PeerLostError that this round gave `rank`, if it gave one."""
        was_waiting = not self.full or rank in self._parts
        failure = self._failure
        return list(failure.ranks) if failure and failure.kind == "lost" and was_waiting else []

    def admit(self, rank: int, channel: Channel) -> None:
        self.members[rank] = channel
        self._one_host &= is_within_host(channel.socket)
        channel.send(Welcome(rank, self._size))

    def start(self) -> None:
        secret = os.urandom(keys.KEY_SIZE)
        for channel in self.members.values():
            channel.send(Start(keys.wrap(channel.key, secret), self._one_host))

    def contribute(self, rank: int, part: bytes) -> None:
        self._parts[rank] = part
        if len(self._parts) == self._size and not self._failure:
            try:
                self._broadcast(encode(Parts([self._parts.pop(r) for r in range(self._size)])))
            except ValueError as error:
                self.fail(Failure("other", f"an allgather in init is too large: {error}"))

    def fail(self, failure: Failure) -> None:
        """Have every member raise an error. Only the first counts, since it causes the rest."""
        if not self._failure:
            self._failure = failure
            self._broadcast(encode(failure))

    def _broadcast(self, data: bytes) -> None:
        for channel in self.members.values():
            channel.write(data)
