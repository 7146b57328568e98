"""The messages between a rank and the rendezvous server."""

from typing import Literal

from commlib._rpc import Message
from commlib.errors import CommError, CommTimeoutError, PeerLostError


class Hello(Message):
    """From a rank that has entered `init`."""

    rank: int
    size: int
    """The number of ranks, parameter servers aside."""
    generation: int = 0
    servers: int = 0


class ServerHello(Message):
    """From a parameter server, with the rank that it would like."""

    rank: int | None


class Present(Message):
    """From a worker that keeps this connection open for as long as it lives."""


class Welcome(Message):
    """The answer to a hello: the client has this place in the round."""

    rank: int
    size: int


class Start(Message):
    """To every rank: the round is complete."""

    wrapped_secret: bytes
    """The round's own, under the key of the rank's connection, which on loopback is clear."""
    one_host: bool


class Part(Message):
    """From a rank: its part of an allgather."""

    data: bytes


class Parts(Message):
    """To every rank: the result of an allgather."""

    parts: list[bytes]


class QueryMissing(Message):
    """From a rank that has waited long enough to warn."""


class Missing(Message):
    """The answer to `QueryMissing`."""

    description: str


class TimedOut(Message):
    """From a rank whose timeout has passed."""

    seconds: float


class Failure(Message):
    """To every rank: the round has failed, and `init` raises this error."""

    kind: Literal["lost", "timeout", "other"]
    message: str
    ranks: tuple[int, ...] = ()

    def error(self) -> CommError:
        if self.kind == "other":
            return CommError(self.message)
        return (PeerLostError if self.kind == "lost" else CommTimeoutError)(
            self.message, self.ranks
        )
