"""A server: it takes commands, and replies to each piece once all workers have sent it."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from commlib import Request
from commlib.communicator import Communicator
from commlib.errors import CommError, PeerLostError
from commlib.rendezvous import roles
from commlib.settings import Settings
from commlib.training.servers import pieces, protocol
from commlib.training.servers.aggregator import Aggregator, PieceTask
from commlib.training.servers.layout import exchange_layout
from commlib.training.servers.protocol import Opcode, Tag
from commlib.training.servers.start import connect_all


def serve() -> None:
    """Serve each `init` of one job's workers, and return when that job has ended."""
    settings, address = Settings.load(), roles.find()
    rendezvous = roles.as_server(address, settings, is_again=False)
    while True:
        world = connect_all(rendezvous, settings)
        try:
            _serve_session(world, settings)
        except PeerLostError as error:
            # A worker may leave with a sum under way. Any other that needs the sum raises itself.
            if not error.exited:
                raise
        try:
            rendezvous = roles.as_server(address, settings, is_again=True)
        except CommError:
            return


def _serve_session(world: Communicator, settings: Settings) -> None:
    with world:
        layout, is_asynchronous, _ = exchange_layout(world, settings.host_id, None)
        serve_worker = functools.partial(
            _serve_worker, world, Aggregator(layout, world.rank, world.kernel)
        )
        # A thread for each worker, so that none waits for another. `world` closes first, which
        # ends them if this one fails.
        with ThreadPoolExecutor(layout.workers, "commlib-serve") as threads, world:
            workers = range(layout.workers if is_asynchronous else 0)
            futures = [threads.submit(serve_worker, worker, Tag.WORKER) for worker in workers]
            serve_worker(0, Tag.COLLECTIVE)
            for future in futures:
                future.result()
            # Stay until all have left, or they would blame this server for rank 0's leaving.
            for worker in range(len(workers), layout.workers):
                serve_worker(worker, Tag.WORKER)


def _serve_worker(world: Communicator, aggregator: Aggregator, worker: int, tag: Tag) -> None:
    """Run one worker's commands, until it leaves."""
    try:
        while (command := protocol.receive_command(world, worker, tag))[0] is not Opcode.LEAVE:
            opcode, arguments = command
            is_collective = opcode in (Opcode.SUM, Opcode.SUM_ENCODED)
            plan: Callable[..., Iterator[PieceTask]] = getattr(aggregator, opcode.value)
            _reply(
                world,
                aggregator.layout.pushers if is_collective else [worker],
                tag,
                plan(*arguments),
            )
    except Exception as error:
        if not isinstance(error, CommError):
            world.close()  # or the worker would wait for a thread that has ended
        raise


def _reply(
    world: Communicator, senders: Sequence[int], tag: Tag, tasks: Iterable[PieceTask]
) -> None:
    """The core accepts a piece only once its receive is posted, so the queues bound the memory."""
    receiving: deque[tuple[PieceTask, list[Request[Any]]]] = deque()
    sending: deque[list[Request[Any]]] = deque()

    def drain(keep: int) -> None:
        while len(sending) > keep:
            for request in sending.popleft():
                request.wait()

    def reply() -> None:
        task, requests = receiving.popleft()
        parts = [request.wait() for request in requests]
        with np.errstate(all="ignore"):
            result = task.combine(parts)
        sending.append([world._isend_expected(result, sender, tag) for sender in senders])
        drain(pieces.MAX_IN_FLIGHT)

    for task in tasks:
        if len(receiving) == pieces.MAX_IN_FLIGHT:
            reply()
        buffers = np.empty((len(senders), task.size), task.dtype)
        receiving.append((task, [world.irecv(buffers[i], s, tag) for i, s in enumerate(senders)]))
    while receiving:
        reply()
    drain(0)
