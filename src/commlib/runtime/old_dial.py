"""Reaching a hub at any of its addresses, and proving the secret to it."""

import errno
import hmac
import math
import os
import select
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from commlib._rpc import Endpoint, handshake
from commlib._util.deadline import Deadline
from commlib.errors import CommError
from commlib.runtime.old_channel import Channel


class Rejection(ConnectionError):
    """What answered is not this job's hub."""


class WrongSecret(Rejection):
    """It is a hub, of a job with another secret."""


class Occupied(CommError):
    """No endpoint is the hub, and at one of them something else answered."""

    def __init__(self, message: str, tried: str = "") -> None:
        super().__init__(message)
        self.tried = tried


class Unreachable(OSError):
    """No endpoint answered. `outcomes` says what became of each."""

    def __init__(self, outcomes: Mapping[Endpoint, OSError]) -> None:
        super().__init__(describe(outcomes))
        self.outcomes = dict(outcomes)


class Target(NamedTuple):
    endpoint: Endpoint
    key: bytes


class Race:
    """Handshakes with many targets at once, each of which ends up in `reached` or in `failed`."""

    def __init__(self, targets: Iterable[Target], seconds: float = math.inf) -> None:
        self.reached: dict[Target, Channel] = {}
        self.failed: dict[Target, OSError] = {}
        self._running: dict[Target, _Attempt] = {}
        self._limit = Deadline(min(seconds, handshake.TIME_LIMIT))
        for target in dict.fromkeys(targets):
            try:
                self._running[target] = _Attempt(target)
            except OSError as error:
                self.failed[target] = error

    @property
    def over(self) -> bool:
        return not self._running

    @property
    def in_conversation(self) -> bool:
        """Whether a host's kernel has taken a connection whose handshake is not over."""
        return any(attempt.connected for attempt in self._running.values())

    def advance(self, seconds: float) -> None:
        """Sleep for at most `seconds`, and take each handshake as far as it goes."""
        poller = select.poll()
        for attempt in self._running.values():
            poller.register(attempt.channel.socket, attempt.channel.events)
        poller.poll(seconds * 1000)
        for target, attempt in list(self._running.items()):
            try:
                if attempt.advance():
                    self.reached[target] = self._running.pop(target).channel
                elif self._limit.expired:
                    raise TimeoutError("no answer")
            except OSError as error:
                self._running.pop(target).channel.close()
                self.failed[target] = error

    def close(self) -> None:
        """Close every connection but those that were taken out of `reached`."""
        for channel in (*self.reached.values(), *(a.channel for a in self._running.values())):
            channel.close()


def dial(
    endpoints: Endpoint | Sequence[Endpoint], key: bytes, poll_interval: Callable[[], float]
) -> Channel:
    """Return a channel to whichever endpoint first proves the secret. All are tried at once.

    `Unreachable` means that another attempt may
    succeed, and a CommError that none will.
    """
    listed = [endpoints] if isinstance(endpoints, Endpoint) else endpoints
    targets = [Target(endpoint, key) for endpoint in listed]
    with closing(Race(targets)) as race:
        while not (race.reached or race.over):
            race.advance(poll_interval())
        if race.reached:
            return race.reached.pop(next(each for each in targets if each in race.reached))
    raise _explain({target.endpoint: race.failed[target] for target in targets})


def describe(outcomes: Mapping[Endpoint, OSError]) -> str:
    """Return a list of what was tried, for a message."""
    alike: dict[str, list[str]] = {}
    for where, error in outcomes.items():
        alike.setdefault(error.strerror or str(error), []).append(str(where))
    return "; ".join(f"{', '.join(places)}: {outcome}" for outcome, places in alike.items())


def _explain(outcomes: Mapping[Endpoint, OSError]) -> Exception:
    tried = describe(outcomes)
    others = f" (tried {tried})" if len(outcomes) > 1 else ""
    for endpoint, error in outcomes.items():
        if isinstance(error, WrongSecret):
            return CommError(
                f"wrong secret: the job at {endpoint} has a different one{others}. Every rank "
                "needs the same COMMLIB_SECRET, or the same key file; under commlib run, leave the "
                "secret as the launcher set it. Two jobs that you start by hand need different "
                "values of MASTER_PORT."
            )
    for endpoint, error in outcomes.items():
        if isinstance(error, Rejection):
            holder = "another program, or by another version of commlib"
            return Occupied(f"{endpoint} is held by {holder}{others}", tried)
    return Unreachable(outcomes)


class _Attempt:
    def __init__(self, target: Target) -> None:
        self.channel = Channel(socket.socket(target.endpoint.family))
        self._key = target.key
        self._expected: bytes | None = None
        try:
            _connect(self.channel.socket, target.endpoint)
        except BaseException:
            self.channel.close()
            raise

    @property
    def connected(self) -> bool:
        try:
            return bool(self.channel.socket.getpeername())
        except OSError:
            return False

    def advance(self) -> bool:
        """Return whether both sides have proved the secret."""
        self.channel.flush()
        if self._expected is None:
            if (challenge := self.channel.read(handshake.CHALLENGE_SIZE)) is None:
                return False
            if not challenge.startswith(handshake.MAGIC):
                raise Rejection("another program")
            response, self._expected = handshake.respond(self._key, challenge)
            self.channel.write(response)
        if (verdict := self.channel.read(handshake.PROOF_SIZE)) is None:
            return False
        if not hmac.compare_digest(verdict, self._expected):
            raise WrongSecret("wrong secret")
        return True


def _connect(connection: socket.socket, endpoint: Endpoint) -> None:
    # While nobody listens, the kernel may pick the very port that is dialled as the local one,
    # and connect the socket to itself. That must not keep rank 0 from binding it.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    code = connection.connect_ex(endpoint)
    if code not in (0, errno.EINPROGRESS):
        raise OSError(code, os.strerror(code))
    if connection.getsockname()[:2] == endpoint:
        raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
