"""An elastic job whose workers a cluster manager starts, such as Ray or Spark."""

import io
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from typing import Any, Protocol, TypeVar

from commlib.rendezvous import elastic, variables
from commlib.rendezvous.elastic_server import ElasticServer
from commlib.rendezvous.secret import new_secret
from commlib.runtime import environment
from commlib.runtime.elastic.discovery import polling
from commlib.runtime.elastic.driver import Driver
from commlib.runtime.elastic.events import Ended, Events, NotStarted, Released
from commlib.runtime.elastic.limits import Limits
from commlib.runtime.elastic.roster import Worker
from commlib.runtime.events import HOST_TROUBLE, Exit
from commlib.runtime.execution import listen
from commlib.runtime.function import check_callable, dump_call, elastic_results
from commlib.runtime.job import settings_of
from commlib.runtime.sinks import say
from commlib.runtime.worker import answer

_T = TypeVar("_T")

_GRACE = 5.0


class Pool(Protocol):
    def discover(self) -> Mapping[str, int]:
        """Return each host's slots, busy ones included. It is polled on a thread of its own."""

    def start(
        self, worker: Worker, call: bytes, done: Callable[[bytes | BaseException], None]
    ) -> None:
        """Have a process on the worker's host run `work(worker, call)`, and do not wait for it.

        Any thread then passes `done` what that returned, or the error that says why it never will.
        """

    def stop(self, worker: Worker) -> None:
        """Kill the worker, frozen or not. It is called once for each, also after `done`."""


def run_on(
    pool: Pool,
    fn: Callable[..., _T],
    limits: Limits,
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    env: Mapping[str, str] | None = None,
) -> list[_T]:
    """Call `fn` on the pool's workers, and return the last members' results in rank order.

    It raises as `commlib.run` does, and has stopped every worker either way.
    """
    check_callable(fn)
    call, settings, events = io.BytesIO(), settings_of(env or {}), Events()
    dump_call(fn, args, kwargs, call)
    secret = settings.secret or new_secret()
    listener, endpoints = listen(settings, remote=True, local=False)
    shared = {
        **(env or {}),
        environment.SECRET: secret,
        variables.LAUNCHER: ",".join(map(str, endpoints)),
    }
    hub = ElasticServer(listener, os.fsencode(secret), events.put)
    hub.serve_job()
    starter = _PoolStarter(pool, call.getvalue(), events)
    with closing(hub), closing(starter), polling(pool.discover, events.put):
        verdict = Driver(limits, starter, hub, events, shared, settings, _GRACE).run()
    return elastic_results(verdict, starter.replies)


def work(worker: Worker, call: bytes) -> bytes:
    """In a worker's process: make the call, and return what came of it."""
    with environment.lent(worker.env):
        line, reply = elastic.connection(), io.BytesIO()
        try:
            status = answer(lambda: pickle.loads(call), reply)
        except SystemExit as exit:
            status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        finally:
            # The process may live on, so nothing else would tell the others that it has left.
            if basics := sys.modules.get("commlib.training.basics"):
                with suppress(Exception):
                    basics.shutdown()
            if line is not None:
                line.close()
    return pickle.dumps((os.getpid(), status % 256, reply.getvalue()))


def unanswered(pid: int, code: int) -> bytes:
    """Stand in for `work`, whose process ended first: `code` is its status, or a negated signal."""
    return pickle.dumps((pid, code, b""))


class _PoolStarter:
    def __init__(self, pool: Pool, call: bytes, events: Events) -> None:
        self.replies: dict[int, io.BytesIO] = {}
        self._pool = pool
        self._call = call
        self._events = events
        self._started: dict[int, Worker] = {}

    def start(self, worker: Worker, width: int) -> None:
        def done(outcome: bytes | BaseException) -> None:
            file = io.BytesIO()
            if self.replies.setdefault(worker.id, file) is not file:
                return
            if isinstance(outcome, BaseException):
                why = f"{type(outcome).__name__}: {outcome}"
                self._events.put(Ended(Exit(worker.id, 0, HOST_TROUBLE, time.monotonic(), why)))
            else:
                pid, status, reply = pickle.loads(outcome)
                file.write(reply)
                self._events.put(Ended(Exit(worker.id, pid, status, time.monotonic())))

        self._started[worker.id] = worker
        try:
            self._pool.start(worker, self._call, done)
        except Exception as error:
            message = f"cannot start a worker on {worker.host}: {error!r}"
            self._events.put(NotStarted(worker.id, message, HOST_TROUBLE))

    def send(self, worker: Worker, number: int) -> None:
        """A pool knows no signals."""

    def flush(self) -> None:
        """Nothing is ever on its way."""

    def release(self, worker: Worker, grace: float) -> None:
        try:
            self._pool.stop(self._started.pop(worker.id))
        except Exception as error:
            say([f"warning: cannot stop worker {worker.id} on {worker.host}: {error!r}"])
        self._events.put(Released(worker.id))

    def close(self) -> None:
        for worker in list(self._started.values()):
            self.release(worker, 0)
