"""The hub's record of one `init`: who has come, and the allgather under way."""

import os

from commlib.errors import CommError
from commlib.rendezvous.channel import MAX_FRAME_SIZE, Channel, Kind, pack_parts


class Round:
    def __init__(self, size: int) -> None:
        self.members: dict[int, Channel] = {}
        self.failed = False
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

    def admit(self, rank: int, channel: Channel, *, within_host: bool) -> None:
        self.members[rank] = channel
        self._one_host &= within_host
        channel.send_fields(Kind.WELCOME)

    def start(self) -> None:
        salt = os.urandom(32).hex()
        for channel in self.members.values():
            channel.send_fields(Kind.START, salt=salt, one_host=self._one_host)

    def contribute(self, rank: int, part: bytes) -> None:
        self._parts[rank] = part
        if len(self._parts) < self._size or self.failed:
            return
        payload = pack_parts([self._parts.pop(rank) for rank in range(self._size)])
        if len(payload) > MAX_FRAME_SIZE:
            self.fail(CommError(f"an allgather in init is limited to {MAX_FRAME_SIZE} bytes"))
            return
        for channel in self.members.values():
            channel.send(Kind.PARTS, payload)

    def fail(self, error: CommError) -> None:
        """Have every member raise `error`. Only the first counts: the rest follow from it."""
        if not self.failed:
            self.failed = True
            for channel in self.members.values():
                send_failure(channel, error)


def send_failure(channel: Channel, error: CommError) -> None:
    ranks = getattr(error, "ranks", [])
    channel.send_fields(Kind.FAILURE, type=type(error).__name__, message=str(error), ranks=ranks)
