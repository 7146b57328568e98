"""A worker's connection to the servers: the pipeline of pieces, and its failures."""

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
from commlib.training.servers import pieces, protocol
from commlib.training.servers.layout import ServerLayout
from commlib.training.servers.protocol import Opcode, Tag

# A little more than the core waits before it reports a rank failure.
_PROBE_SECONDS = 0.35


class Chunk(NamedTuple):
    server: int
    message: NDArray[Any]
    reply: NDArray[Any]
    """It may share memory with `message`, since a server replies only when it has all of it."""
    unpack: Callable[[], None] | None = None


class ServerClient:
    def __init__(
        self,
        world: Communicator,
        layout: ServerLayout,
        local_comm: Communicator | None,
        is_asynchronous: bool,
        timeout: float,
    ) -> None:
        self.layout, self.local_comm, self.is_asynchronous = layout, local_comm, is_asynchronous
        self.rank, self.kernel = world.rank, world.kernel
        self.pushes = world.rank in layout.pushers
        # The tensors whose residuals the servers keep, by the id of rank 0's record.
        self.residuals: set[int] = set()
        self.released: deque[int] = deque()  # those that the servers should free next
        self._world, self._timeout = world, timeout
        self._locks = {Tag.COLLECTIVE: threading.Lock(), Tag.WORKER: threading.Lock()}
        self._failure: CommError | None = None

    @contextlib.contextmanager
    def using(self, tag: Tag) -> Iterator[None]:
        """Lock a tag. An error in the block leaves pieces in flight, so it disconnects."""
        with self._locks[tag]:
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

    def send_command(
        self, servers: Iterable[int], tag: Tag, opcode: Opcode, *arguments: Any
    ) -> None:
        if tag is Tag.WORKER or self.rank == 0:
            for server in servers:
                # Not waited for: a failure would show in the pieces that follow.
                protocol.send_command(self._world, server, tag, opcode, *arguments)

    def stream(self, tag: Tag, chunks: Iterable[Chunk]) -> None:
        """Send the chunks, with a few in flight to each server, and wait for all the replies."""
        in_flight: deque[tuple[Chunk, Request[Any], Request[Any]]] = deque()

        def complete_oldest() -> None:
            chunk, *requests = in_flight.popleft()
            counts[chunk.server] -= 1
            for request in requests:
                self._wait(request)
            if chunk.unpack:
                chunk.unpack()

        world, counts = self._world, Counter[int]()
        for chunk in chunks:
            # No more than the server has posted receives for, or one would block earlier ones.
            while counts[chunk.server] == pieces.MAX_IN_FLIGHT:
                complete_oldest()
            counts[chunk.server] += 1
            reply = world.irecv(chunk.reply, chunk.server, tag)
            # A server posts the next receive as it replies. A handshake for each piece would wait
            # behind the data that flows the other way.
            sent = world._isend_expected(chunk.message, chunk.server, tag)
            in_flight.append((chunk, reply, sent))
        while in_flight:
            complete_oldest()

    def explain(self, error: Exception) -> Exception:
        """Name the failed server, if a worker that `error` names only left because of it."""
        if not isinstance(error, PeerLostError) or error is self._failure:
            return error
        failure = self._failure or self._probe_failure()
        is_of_server = (
            isinstance(failure, PeerLostError) and max(failure.ranks) >= self.layout.workers
        )
        return failure if failure and is_of_server else error

    def close(self) -> None:
        """Tell the servers that nothing more will come, unless pieces are in flight."""
        tags = [Tag.COLLECTIVE, Tag.WORKER] if self.rank == 0 else [Tag.WORKER]
        closed = CommError("the connection to the servers is closed")
        self._failure = self._failure or closed  # first, so that no new exchange starts
        is_idle = self._failure is closed and not any(x.locked() for x in self._locks.values())
        try:
            with contextlib.suppress(CommError):
                for tag in tags if is_idle else ():
                    for server in range(self.layout.workers, self._world.size):
                        for request in protocol.send_command(
                            self._world, server, tag, Opcode.LEAVE
                        ):
                            self._wait(request)
        finally:
            self._disconnect()

    def _disconnect(self) -> None:
        for comm in filter(None, (self.local_comm, self._world)):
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
            # An error of `local_comm` would give ranks within the host.
            return self._probe_failure() or error
        if isinstance(error, CommError) and not isinstance(error, MismatchError):
            return error
        return CommError(f"an exchange with the servers was cut short by {error!r}")

    def _probe_failure(self) -> PeerLostError | None:
        """Return the rank failure that has broken the connection, if there is one."""
        try:
            never = self._world.irecv(np.empty(1), self.layout.workers, Tag.UNUSED)
            never.wait(_PROBE_SECONDS)
        except PeerLostError as error:
            servers = name_ranks(range(self.layout.workers, self._world.size))
            message = f"{error.reason or error}, so the servers ({servers}) cannot be used"
            failure = PeerLostError(message, error.ranks)
            failure.reason, failure.exited = error.reason, error.exited
            return failure
        except CommError:
            pass
        return None
