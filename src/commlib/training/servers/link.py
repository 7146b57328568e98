"""A worker's connection to the servers: the pipeline of pieces, and what happens after a loss."""

import contextlib
import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from commlib import Request
from commlib._util.text import name_ranks
from commlib.communicator import Communicator
from commlib.errors import (
    CommError,
    CommTimeoutError,
    MismatchError,
    PeerLostError,
    StillPendingError,
)
from commlib.training.servers import pieces, wire
from commlib.training.servers.layout import Layout
from commlib.training.servers.wire import Lane, Verb

# A little more than the core waits before it acts on a loss.
_SECONDS_FOR_NEWS = 0.35


class Parcel(NamedTuple):
    server: int
    message: NDArray[Any]
    answer: NDArray[Any]
    """It may be the message's own memory, since no server answers before it has all of that."""
    unpack: Callable[[], None] | None = None


class Link:
    def __init__(
        self,
        world: Communicator,
        layout: Layout,
        team: Communicator | None,
        is_asynchronous: bool,
        timeout: float,
    ) -> None:
        self.layout, self.team, self.is_asynchronous = layout, team, is_asynchronous
        self.rank, self.kernel = world.rank, world.kernel
        self.pushes = world.rank in layout.pushers
        self.residuals: set[int] = set()  # that the servers keep, by the id of rank 0's own
        self.forgotten: deque[int] = deque()  # of those, and the servers have yet to hear of it
        self._world, self._timeout = world, timeout
        self._locks = {Lane.TOGETHER: threading.Lock(), Lane.ALONE: threading.Lock()}
        self._failure: CommError | None = None

    @contextlib.contextmanager
    def using(self, lane: Lane) -> Iterator[None]:
        """An error in the block leaves pieces on their way, so it ends the connection."""
        with self._locks[lane]:
            if self._failure:
                raise self._failure.with_traceback(None)
            try:
                yield
            except BaseException as error:
                self._failure = self._cause_of(error)
                if isinstance(error, CommTimeoutError):
                    # Or closing would wait without limit to deliver the pieces.
                    self._world._break(str(error))
                self._disconnect()
                if self._failure is error or not isinstance(error, Exception):
                    raise
                raise self._failure from (None if isinstance(error, CommError) else error)

    def order(self, servers: Iterable[int], lane: Lane, verb: Verb, *arguments: Any) -> None:
        if lane is Lane.ALONE or self.rank == 0:
            for server in servers:
                # Not waited for: a failure would show in the pieces that follow.
                wire.send_order(self._world, server, lane, verb, *arguments)

    def stream(self, lane: Lane, parcels: Iterable[Parcel]) -> None:
        """Send each parcel when an earlier one has come back, and wait for them all."""
        flying: deque[tuple[Parcel, Request[Any], Request[Any]]] = deque()

        def land() -> None:
            parcel, *requests = flying.popleft()
            counts[parcel.server] -= 1
            for request in requests:
                self._wait(request)
            if parcel.unpack:
                parcel.unpack()

        world, counts = self._world, Counter[int]()
        for parcel in parcels:
            # No more than the server has asked for, or one would hold up those before it.
            while counts[parcel.server] == pieces.DEPTH:
                land()
            counts[parcel.server] += 1
            answer = world.irecv(parcel.answer, parcel.server, lane)
            # A server asks for the next piece as it answers one. A handshake for each would wait
            # behind the data that flows the other way.
            sent = world._isend_expected(parcel.message, parcel.server, lane)
            flying.append((parcel, answer, sent))
        while flying:
            land()

    def explain(self, error: Exception) -> Exception:
        """A worker that has lost a server leaves, and the others should not blame it for that."""
        if not isinstance(error, PeerLostError) or error is self._failure:
            return error
        news = self._failure or self._news()
        is_of_server = isinstance(news, PeerLostError) and max(news.ranks) >= self.layout.workers
        return news if news and is_of_server else error

    def close(self) -> None:
        """Tell the servers that nothing more will come, unless something is on its way."""
        lanes = [Lane.TOGETHER, Lane.ALONE] if self.rank == 0 else [Lane.ALONE]
        closed = CommError("the connection to the servers is closed")
        self._failure = self._failure or closed  # first, so that no exchange starts after the look
        is_idle = self._failure is closed and not any(x.locked() for x in self._locks.values())
        try:
            with contextlib.suppress(CommError):
                for lane in lanes if is_idle else ():
                    for server in range(self.layout.workers, self._world.size):
                        for request in wire.send_order(self._world, server, lane, Verb.LEAVE):
                            self._wait(request)
        finally:
            self._disconnect()

    def _disconnect(self) -> None:
        for comm in filter(None, (self.team, self._world)):
            with contextlib.suppress(CommError):
                comm.close()

    def _wait(self, request: Request[Any]) -> None:
        try:
            request.wait(None if math.isinf(self._timeout) else self._timeout)
        except StillPendingError as error:
            raise CommTimeoutError(
                f"timed out after {self._timeout:g} s waiting for the server that is "
                f"{name_ranks(error.ranks)}, or for a worker that it waits for",
                error.ranks,
            ) from None

    def _cause_of(self, error: BaseException) -> CommError:
        if isinstance(error, PeerLostError):
            # The team's error would count ranks within the team.
            return self._news() or error
        if isinstance(error, CommError) and not isinstance(error, MismatchError):
            return error
        return CommError(f"an exchange with the servers was cut short by {error!r}")

    def _news(self) -> PeerLostError | None:
        """Return the loss that has broken the connection, if one has."""
        try:
            never = self._world.irecv(np.empty(1), self.layout.workers, Lane.SILENT)
            never.wait(_SECONDS_FOR_NEWS)
        except PeerLostError as error:
            servers = name_ranks(range(self.layout.workers, self._world.size))
            fate = str(error).partition(", so ")[0]
            return PeerLostError(f"{fate}, so the servers ({servers}) cannot be used", error.ranks)
        except CommError:
            pass
        return None
