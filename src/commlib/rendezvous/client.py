"""A rank's side of a round at the rendezvous server."""

import enum
import errno
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from commlib._rpc import Channel, Endpoint, Message, dial, keys
from commlib._rpc.client import Occupied, SecretRefused, Unreachable, describe
from commlib._rpc.tls import Corrupted
from commlib._util.deadline import Deadline
from commlib.errors import CommError, CommTimeoutError, PeerLostError
from commlib.rendezvous import protocol, routes
from commlib.rendezvous.interface import Rendezvous
from commlib.rendezvous.network import LOOPBACK
from commlib.rendezvous.protocol import Hello, ServerHello
from commlib.rendezvous.secret import how_to_share
from commlib.rendezvous.server import RendezvousServer
from commlib.rendezvous.waiting import InitDeadline
from commlib.settings import Settings

_M = TypeVar("_M", bound=Message)

_SECONDS_FOR_ANSWER = 1.0
# A server in this very process cannot be frozen or cut off, only slow.
_SECONDS_FOR_OWN_ANSWER = 30.0
_RETRY_SECONDS = 0.02
_NOT_THERE = (errno.ECONNREFUSED, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EAFNOSUPPORT)


class ServerKind(enum.Enum):
    """Who runs the rendezvous server, and so what it means when that does not answer."""

    LAUNCHER = enum.auto()
    """It listened before any rank started."""
    ANNOUNCED = enum.auto()
    """Rank 0, which has said that it listens."""
    MASTER = enum.auto()
    """Rank 0, which may not be up yet."""
    SCANNED = enum.auto()
    """The same, at one of several ports. Other programs may have the rest."""


class RendezvousClient(Rendezvous):
    """Usable once `serve` or `connect` has returned. After an error, only `close` is.

    `owner` is what messages call the process that runs the server, unless that is the launcher.
    """

    _channel: Channel

    def __init__(
        self, hello: Hello | ServerHello, key: bytes, settings: Settings, owner: str = "rank 0"
    ) -> None:
        self.rank, self.size = hello.rank or 0, 0  # until the server's welcome
        self.secret = b""
        self.address = LOOPBACK
        self.server: Endpoint | None = None
        """The endpoint that proved the secret, once `connect` has found one."""
        self._hello, self._key, self._settings, self._owner = hello, key, settings, owner
        self._launched = False
        self._answer_seconds = _SECONDS_FOR_ANSWER
        self._resources = ExitStack()

    def serve(self, server: RendezvousServer) -> None:
        """As rank 0, run `server`, and wait there for the others."""
        self._answer_seconds = _SECONDS_FOR_OWN_ANSWER
        self._resources.callback(server.close)
        self._greet(server.serve_once())
        self._await_start(InitDeadline(self._settings))

    def connect(
        self, endpoints: Sequence[Endpoint], kind: ServerKind, begun: InitDeadline | None = None
    ) -> None:
        """Wait for the others at the server that is at one of `endpoints`."""
        if kind is ServerKind.LAUNCHER:
            self._launched, self._owner = True, "the launcher"
        deadline = begun or InitDeadline(self._settings)
        tried = describe(dict.fromkeys(endpoints, TimeoutError("no answer")))

        def poll_interval() -> float:
            if deadline.warning_due():
                deadline.warn(self.rank, f"{self._owner} ({tried})")
            if deadline.expired:
                raise self._no_answer(deadline, f" ({tried})")
            return deadline.poll_interval()

        while True:
            try:
                self._enter_round(endpoints, poll_interval)
                break
            except Unreachable as error:
                tried = str(error)
                if all(each.errno in _NOT_THERE for each in error.outcomes.values()):
                    self._raise_if_gone(kind, tried)
            except SecretRefused as error:
                raise self._wrong_secret(error, kind) from None
            except Occupied as error:
                if kind is not ServerKind.SCANNED:
                    raise
                tried = error.tried
            except Corrupted as error:
                raise self._corrupted(error) from None
            except OSError as error:
                self._resources.close()
                tried = f"{self.server}: {error.strerror or error}"
            poll_interval()
            deadline.pause(at_least=_RETRY_SECONDS)
        self._await_start(deadline)

    def allgather(self, data: bytes) -> list[bytes]:
        self._channel.send(protocol.Part(bytes(data)))
        return self._await(protocol.Parts, InitDeadline(self._settings)).parts

    def close(self) -> None:
        self._resources.close()

    def _raise_if_gone(self, kind: ServerKind, tried: str) -> None:
        """Waiting does not help if the server is known to have listened."""
        cause = f"{self._owner} is gone, or {socket.gethostname()} has no route to it ({tried})"
        if kind is ServerKind.LAUNCHER:
            advice = "If this process is not one of its ranks, unset COMMLIB_LAUNCHER."
            raise CommError(f"{cause}. {advice}") from None
        if kind is ServerKind.ANNOUNCED:
            raise PeerLostError(cause, [0]) from None

    def _greet(self, channel: Channel) -> None:
        self._channel = channel
        self._resources.callback(channel.close)
        channel.send(self._hello)

    def _enter_round(
        self, endpoints: Sequence[Endpoint], poll_interval: Callable[[], float]
    ) -> None:
        # Until the welcome, a closed connection may only mean that the last init's server ended.
        self._greet(dial(endpoints, self._key, poll_interval))
        self.server = Endpoint(*self._channel.socket.getpeername()[:2])
        while self._receive() is None:
            self._channel.wait(poll_interval())

    def _await_start(self, deadline: InitDeadline) -> None:
        start = self._await(protocol.Start, deadline)
        self.secret = keys.unwrap(self._channel.key, start.wrapped_secret)
        if start.one_host:
            self.address = routes.loopback(self._settings)
        else:
            self.address = routes.find_address(self, self._settings)

    def _await(self, kind: type[_M], deadline: InitDeadline) -> _M:
        answer: Deadline | None = None
        try:
            while True:
                if (message := self._receive()) is not None:
                    # After TimedOut the server fails the round, even if it has just completed.
                    if isinstance(message, kind) and answer is None:
                        return message
                    if isinstance(message, protocol.Missing):
                        deadline.warn(self.rank, message.description)
                elif deadline.warning_due():
                    self._channel.send(protocol.QueryMissing())
                elif answer is None and deadline.expired:
                    # Only the server knows which ranks are missing, and it tells all the others.
                    self._channel.send(protocol.TimedOut(deadline.timeout))
                    answer = Deadline(self._answer_seconds)
                elif answer is not None and answer.expired:
                    raise self._no_answer(deadline)
                else:
                    self._channel.wait((answer or deadline).poll_interval())
        except Corrupted as error:
            raise self._corrupted(error) from None
        except OSError:
            text = f"{self._owner} died or left during init"
            raise (CommError(text) if self._launched else PeerLostError(text, [0])) from None

    def _receive(self) -> Message | None:
        message = self._channel.receive()
        if isinstance(message, protocol.Failure):
            raise message.error()
        if isinstance(message, protocol.Welcome):
            self.rank, self.size = message.rank, message.size
        return message

    def _wrong_secret(self, error: SecretRefused, kind: ServerKind) -> CommError:
        if kind in (ServerKind.MASTER, ServerKind.SCANNED):
            return CommError(f"{error}. {how_to_share(self._settings, is_wrong_here=True)}")
        return CommError(f"{error}. Under a launcher, leave COMMLIB_SECRET as it is.")

    def _corrupted(self, error: Corrupted) -> CommError:
        return CommError(f"rank {self.rank} lost its connection to {self._owner} in init: {error}")

    def _no_answer(self, deadline: InitDeadline, detail: str = "") -> CommTimeoutError:
        message = f"{self._owner} did not answer init within {deadline.timeout:g} s{detail}"
        return CommTimeoutError(message, [] if self._launched else [0])


@contextmanager
def closed_on_error(client: RendezvousClient) -> Iterator[RendezvousClient]:
    try:
        yield client
    except BaseException:
        client.close()
        raise
