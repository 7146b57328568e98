"""What a communicator needs from any way of finding its peers."""

from contextlib import suppress
from types import TracebackType
from typing import Protocol, Self, TypeVar

from commlib._rpc.message import Message, ProtocolError, decode, encode
from commlib.errors import CommError

_M = TypeVar("_M", bound=Message)


class Rendezvous(Protocol):
    """The ranks of a job, connected for the length of one `init`."""

    rank: int
    size: int
    secret: bytes
    """The same on every rank, and new for each `init`. The core's own connections prove it."""
    address: str
    """The numeric local address on which the other ranks can reach this one."""

    def allgather(self, data: bytes) -> list[bytes]:
        """Return every rank's `data`, in rank order."""

    def close(self) -> None:
        """Release the connections. A second call does nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()


def share(group: Rendezvous, message: _M) -> list[_M]:
    """Return every rank's `message`, in rank order."""
    return [unpack(type(message), part) for part in group.allgather(encode(message))]


def unpack(kind: type[_M], data: bytes) -> _M:
    """Decode what another rank has shared during `init`."""
    with suppress(ProtocolError):
        if isinstance(message := decode(data), kind):
            return message
    raise CommError("a rank sent malformed data in init: do all run this version of commlib?")
