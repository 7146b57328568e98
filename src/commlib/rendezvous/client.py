"""A rank's side of a meeting at a hub."""

import enum
import errno
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from commlib._util.deadline import Deadline
from commlib.errors import CommError, CommTimeoutError, PeerLostError
from commlib.rendezvous import handshake, routes
from commlib.rendezvous.channel import Channel, Frame, Kind, unpack_parts
from commlib.rendezvous.dial import Occupied, Unreachable, describe, dial
from commlib.rendezvous.interface import Rendezvous
from commlib.rendezvous.network import LOOPBACK, Endpoint
from commlib.rendezvous.server import RendezvousServer
from commlib.rendezvous.waiting import InitDeadline
from commlib.settings import Settings

_SECONDS_FOR_VERDICT = 1.0
# A hub in this very process cannot be frozen or cut off, only slow.
_SECONDS_FOR_OWN_VERDICT = 30.0
_RETRY_SECONDS = 0.02
_DEAD_ENDS = (errno.ECONNREFUSED, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EAFNOSUPPORT)


class ServerKind(enum.Enum):
    """Whose hub a rank visits, and so what it means when that does not answer."""

    LAUNCHER = enum.auto()
    """It listened before any rank started."""
    ANNOUNCED = enum.auto()
    """Rank 0, which has said that it listens."""
    MASTER = enum.auto()
    """Rank 0, which may not be up yet."""
    SCANNED = enum.auto()
    """The same, at one of several ports. Other programs may have the rest."""


class RendezvousClient(Rendezvous):
    """Usable once `host` or `visit` has returned. After an error, only `close` is."""

    _channel: Channel

    def __init__(
        self, rank: int, size: int, key: bytes, settings: Settings, generation: int = 0
    ) -> None:
        self.rank = rank
        self.size = size
        self.secret = b""
        self.address = LOOPBACK
        self.hub: Endpoint | None = None
        """The endpoint that proved the secret, once `visit` has found one."""
        self._key = key
        self._generation = generation
        self._settings = settings
        self._launched = False
        self._verdict_seconds = _SECONDS_FOR_VERDICT
        self._resources = ExitStack()

    def host(self, hub: RendezvousServer) -> None:
        """As rank 0, run `hub`, and wait there for the others."""
        self._verdict_seconds = _SECONDS_FOR_OWN_VERDICT
        channel = hub.serve_once()
        self._resources.callback(hub.close)
        self._greet(channel)
        self._await_start(InitDeadline(self._settings))

    def connect(
        self, endpoints: Sequence[Endpoint], host: ServerKind, begun: InitDeadline | None = None
    ) -> None:
        """Wait for the others at the hub that is at one of `endpoints`."""
        self._launched = host is ServerKind.LAUNCHER
        deadline = begun or InitDeadline(self._settings)
        tried = describe(dict.fromkeys(endpoints, TimeoutError("no answer")))

        def poll_interval() -> float:
            if deadline.warning_due():
                deadline.warn(self.rank, f"{self._host} ({tried})")
            if deadline.expired:
                raise self._silent_host(deadline, f" ({tried})")
            return deadline.poll_interval()

        while True:
            try:
                self._take_seat(endpoints, poll_interval)
                break
            except Unreachable as error:
                tried = str(error)
                if all(each.errno in _DEAD_ENDS for each in error.outcomes.values()):
                    self._give_up_on(host, tried)
            except Occupied as error:
                if host is not ServerKind.SCANNED:
                    raise
                tried = error.tried
            except OSError as error:
                self._resources.close()
                tried = f"{self.hub}: {error.strerror or error}"
            poll_interval()
            deadline.pause(at_least=_RETRY_SECONDS)
        self._await_start(deadline)

    def allgather(self, data: bytes) -> list[bytes]:
        self._channel.send(Kind.PART, bytes(data))
        return unpack_parts(self._await(Kind.PARTS, InitDeadline(self._settings)).payload)

    def close(self) -> None:
        self._resources.close()

    @property
    def _host(self) -> str:
        return "the launcher" if self._launched else "rank 0"

    def _give_up_on(self, host: ServerKind, tried: str) -> None:
        """Raise, if `host` is known to have listened: waiting would not help."""
        cause = f"{self._host} is gone, or {socket.gethostname()} has no route to it ({tried})"
        if host is ServerKind.LAUNCHER:
            advice = "If this process is not one of its ranks, unset COMMLIB_LAUNCHER."
            raise CommError(f"{cause}. {advice}") from None
        if host is ServerKind.ANNOUNCED:
            raise PeerLostError(cause, [0]) from None

    def _greet(self, channel: Channel) -> None:
        self._channel = channel
        self._resources.callback(channel.close)
        channel.send_fields(Kind.HELLO, rank=self.rank, size=self.size, generation=self._generation)

    def _take_seat(self, endpoints: Sequence[Endpoint], poll_interval: Callable[[], float]) -> None:
        # Until the welcome, a closed connection may be only the last init's hub going away.
        self._greet(dial(endpoints, self._key, poll_interval))
        self.hub = Endpoint(*self._channel.socket.getpeername()[:2])
        while self._receive() is None:
            self._channel.wait(poll_interval())

    def _await_start(self, deadline: InitDeadline) -> None:
        start = self._await(Kind.START, deadline).fields
        self.secret = handshake.core_secret(self._key, bytes.fromhex(start["salt"]))
        if start["one_host"]:
            self.address = routes.loopback(self._settings)
        else:
            self.address = routes.find_address(self, self._settings)

    def _await(self, kind: Kind, deadline: InitDeadline) -> Frame:
        verdict: Deadline | None = None
        try:
            while True:
                frame = self._receive()
                if frame is not None:
                    # Once we have given up, the hub fails the meeting even if it just completed.
                    if frame.kind is kind and verdict is None:
                        return frame
                    if frame.kind is Kind.MISSING:
                        deadline.warn(self.rank, frame.fields["who"])
                elif deadline.warning_due():
                    self._channel.send_fields(Kind.QUERY)
                elif verdict is None and deadline.expired:
                    # Only the hub knows who is missing, and it tells all who came.
                    self._channel.send_fields(Kind.GIVE_UP, seconds=deadline.timeout)
                    verdict = Deadline(self._verdict_seconds)
                elif verdict is not None and verdict.expired:
                    raise self._silent_host(deadline)
                else:
                    self._channel.wait((verdict or deadline).poll_interval())
        except OSError:
            message = f"{self._host} died or left during init"
            raise (CommError(message) if self._launched else PeerLostError(message, [0])) from None

    def _receive(self) -> Frame | None:
        frame = self._channel.receive()
        if frame is None or frame.kind is not Kind.FAILURE:
            return frame
        failure = frame.fields
        for blaming in (PeerLostError, CommTimeoutError):
            if failure["type"] == blaming.__name__:
                raise blaming(failure["message"], failure["ranks"])
        raise CommError(failure["message"])

    def _silent_host(self, deadline: InitDeadline, detail: str = "") -> CommTimeoutError:
        message = f"{self._host} did not answer init within {deadline.timeout:g} s{detail}"
        return CommTimeoutError(message, [] if self._launched else [0])


@contextmanager
def closed_on_error(member: RendezvousClient) -> Iterator[RendezvousClient]:
    try:
        yield member
    except BaseException:
        member.close()
        raise
