"""Connects to a server at any of its addresses, and proves the secret to it."""

from __future__ import annotations

import errno
import math
import os
import select
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from .._util.deadline import Deadline
from ..errors import CommError
from . import handshake
from .channel import Channel, poll
from .endpoint import Endpoint
from .tls import Corrupted, Rejection, WrongSecret


class Occupied(CommError):
    """No endpoint is the server, and at one of them something else answered."""

    def __init__(self, message: str, tried: str = "") -> None:
        super().__init__(message)
        self.tried = tried


class SecretRefused(CommError):
    """No endpoint is the server, and at one of them is a job with another secret."""


class Unreachable(OSError):
    """No endpoint answered. `outcomes` says what became of each."""

    def __init__(self, outcomes: Mapping[Endpoint, OSError]) -> None:
        super().__init__(describe(outcomes))
        self.outcomes = dict(outcomes)


class Target(NamedTuple):
    endpoint: Endpoint
    key: bytes


class ParallelDial:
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
    def has_connected(self) -> bool:
        """Whether a host's kernel has accepted a connection whose handshake is not over."""
        return any(attempt.connected for attempt in self._running.values())

    def advance(self, seconds: float) -> None:
        """Sleep for at most `seconds`, and take each handshake as far as it goes."""
        attempts = self._running.values()
        poll({each: mask for a in attempts for each, mask in a.events.items()}, seconds)
        for target, attempt in list(self._running.items()):
            try:
                if (channel := attempt.advance()) is not None:
                    self.reached[target] = channel
                    del self._running[target]
                elif self._limit.expired:
                    raise TimeoutError("no answer")
            except OSError as error:
                self._running.pop(target).close()
                self.failed[target] = error

    def close(self) -> None:
        """Close every connection but those that were taken out of `reached`."""
        for channel in self.reached.values():
            channel.close()
        for attempt in self._running.values():
            attempt.close()


def dial(
    endpoints: Endpoint | Sequence[Endpoint],
    key: bytes,
    poll_interval: Callable[[], float] = lambda: 0.2,
) -> Channel:
    """Return a channel to whichever endpoint first proves the secret. All are tried at once.

    `poll_interval` gives the length of each sleep, or raises to end the wait, which otherwise lasts
    at most the handshake's time limit. `Unreachable` means that another attempt may succeed, and a
    CommError that none will.
    """
    listed = [endpoints] if isinstance(endpoints, Endpoint) else endpoints
    targets = [Target(endpoint, key) for endpoint in listed]
    with closing(ParallelDial(targets)) as dials:
        while not (dials.reached or dials.over):
            dials.advance(poll_interval())
        if dials.reached:
            return dials.reached.pop(next(each for each in targets if each in dials.reached))
    raise _explain({target.endpoint: dials.failed[target] for target in targets})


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
            return SecretRefused(f"wrong secret: the job at {endpoint} has a different one{others}")
    for endpoint, error in outcomes.items():
        if isinstance(error, Corrupted):
            return Occupied(f"{error}{others}", tried)
        if isinstance(error, Rejection):
            holder = "another program, or by another version of commlib"
            return Occupied(f"{endpoint} is held by {holder}{others}", tried)
    return Unreachable(outcomes)


class _Attempt(handshake.Handshake):
    """A client's handshake, from before its socket is connected."""

    def __init__(self, target: Target) -> None:
        super().__init__(socket.socket(target.endpoint.family), target.key, is_server=False)
        self.connected = False
        try:
            _connect(self.socket, target.endpoint)
        except BaseException:
            self.close()
            raise

    @property
    def events(self) -> dict[int, int]:
        return super().events if self.connected else {self.socket.fileno(): select.POLLOUT}

    def advance(self) -> Channel | None:
        if not self.connected:
            if not poll(self.events, 0):
                return None
            if code := self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code))
            self.connected = True
        return super().advance()


def _connect(connection: socket.socket, endpoint: Endpoint) -> None:
    # While nobody listens, the kernel may pick the very port that is dialled as the local one,
    # and connect the socket to itself. That must not keep rank 0 from binding it.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    code = connection.connect_ex(endpoint)
    if code not in (0, errno.EINPROGRESS):
        raise OSError(code, os.strerror(code))
    if connection.getsockname()[:2] == endpoint:
        raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
