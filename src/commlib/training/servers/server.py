"""A server: it takes orders, and answers each piece as soon as all of its parts have come."""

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
from commlib.training.servers import pieces, wire
from commlib.training.servers.layout import survey
from commlib.training.servers.start import connect_all
from commlib.training.servers.tasks import Task, Tasks
from commlib.training.servers.wire import Lane, Verb

_LEFT = " exited or closed the communicator"  # as the core says of ranks that have not died


def serve() -> None:
    """Serve each `init` of one job's workers, and return when that job has ended."""
    settings, site = Settings.load(), roles.find()
    meeting = roles.as_server(site, settings, is_again=False)
    while True:
        world = connect_all(meeting, settings)
        try:
            _serve_session(world, settings)
        except PeerLostError as error:
            # A worker may leave with a sum under way. Any other that needs the sum raises itself.
            if _LEFT not in str(error):
                raise
        try:
            meeting = roles.as_server(site, settings, is_again=True)
        except CommError:
            return


def _serve_session(world: Communicator, settings: Settings) -> None:
    with world:
        layout, is_asynchronous, _ = survey(world, settings.host_id, None)
        follow = functools.partial(_follow, world, Tasks(layout, world.rank, world.kernel))
        # A thread for each worker, so that none waits for another. `world` closes first, which
        # ends them if this one fails.
        with ThreadPoolExecutor(layout.workers, "commlib-serve") as threads, world:
            workers = range(layout.workers if is_asynchronous else 0)
            futures = [threads.submit(follow, worker, Lane.ALONE) for worker in workers]
            follow(0, Lane.TOGETHER)
            for future in futures:
                future.result()
            # Stay until all have left, or they would blame this server for rank 0's leaving.
            for worker in range(len(workers), layout.workers):
                follow(worker, Lane.ALONE)


def _follow(world: Communicator, tasks: Tasks, worker: int, lane: Lane) -> None:
    """Carry out one worker's orders, until it leaves."""
    try:
        while (order := wire.receive_order(world, worker, lane))[0] is not Verb.LEAVE:
            verb, arguments = order
            is_joint = verb in (Verb.SUM, Verb.SUM_ENCODED)
            plan: Callable[..., Iterator[Task]] = getattr(tasks, verb.value)
            _answer(world, tasks.layout.pushers if is_joint else [worker], lane, plan(*arguments))
    except Exception as error:
        if not isinstance(error, CommError):
            world.close()  # or the worker would wait for a thread that has ended
        raise


def _answer(world: Communicator, senders: Sequence[int], lane: Lane, tasks: Iterable[Task]) -> None:
    """The core takes a piece in only when it is asked for, so the two queues bound the memory."""
    coming: deque[tuple[Task, list[Request[Any]]]] = deque()
    going: deque[list[Request[Any]]] = deque()

    def drain(keep: int) -> None:
        while len(going) > keep:
            for request in going.popleft():
                request.wait()

    def answer() -> None:
        task, requests = coming.popleft()
        parts = [request.wait() for request in requests]
        with np.errstate(all="ignore"):
            result = task.combine(parts)
        going.append([world._isend_expected(result, sender, lane) for sender in senders])
        drain(pieces.DEPTH)

    for task in tasks:
        if len(coming) == pieces.DEPTH:
            answer()
        buffers = np.empty((len(senders), task.size), task.dtype)
        coming.append((task, [world.irecv(buffers[i], s, lane) for i, s in enumerate(senders)]))
    while coming:
        answer()
    drain(0)
