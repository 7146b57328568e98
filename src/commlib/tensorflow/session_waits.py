"""How a session's op waits for the other ranks without holding one of the session's threads.

One op starts the work, and another takes its result. An `Unbatch` op between them waits, until a
second run of the session releases it. The other ops that wait without a thread, such as those of
queues and iterators, are cancelled when any op of the run fails. That happens at a different point
on each rank, so some ranks would start collectives that the others leave out.
"""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from commlib.tensorflow import _compat
from commlib.tensorflow.sessions import session_graph
from commlib.training.device_ops import Tensor
from commlib.training.operation import Operation

_WAITS = "_commlib_waits"
_ON_THIS_THREAD = tf.compat.v1.RunOptions(inter_op_thread_pool=-1)
# In seconds. Work that ends within _INLINE_WAIT needs no second run.
_INLINE_WAIT, _MAX_POLL_INTERVAL = 0.005, 0.0005
# `Unbatch` fails after 2,147 seconds. So it is released before that, and the next op waits on.
_MAX_MICROSECONDS, _MAX_SECONDS = 2**31 - 1, 2000


class PendingResult(NamedTuple):
    """`finish` waits, and returns the results. With an `operation`, it waits only for that."""

    finish: Callable[[], list[Tensor]]
    operation: Operation[Any] | None = None


class _Started(NamedTuple):
    finish: Callable[[], list[Tensor]]
    is_done: Callable[[], bool]
    sessions: set[Any]
    time: float


def add_ops(
    add_op: Callable[..., list[Tensor]],
    start: Callable[..., PendingResult],
    tensors: Sequence[Tensor],
    dtypes: Sequence[Any],
) -> list[Tensor]:
    """Return the results of `start(*tensors)`. `add_op(function, inputs, dtypes)` calls Python."""
    graph = session_graph()
    if not hasattr(graph, _WAITS):
        setattr(graph, _WAITS, _Waits(graph))
    waits = getattr(graph, _WAITS)
    arguments = add_op(functools.partial(waits.start, start), tensors, [tf.int64] * 3)
    return add_op(waits.finish, [_unbatch(*arguments)], dtypes)


class _Waits:
    """The work that the ops of one graph have started, by its number."""

    def __init__(self, graph: Any) -> None:
        self.sessions: list[Any] = []  # that are running the graph
        self._numbers = itertools.count(1)
        self._started: dict[int, _Started] = {}
        self._pending: dict[int, _Started] = {}  # for which `Unbatch` waits
        self._lock = threading.Lock()
        _track_sessions()
        with graph.as_default(), tf.control_dependencies(None):
            self._inputs = [tf.compat.v1.placeholder(tf.int64) for _ in range(3)]
            self._release_op = _unbatch(*self._inputs).op

    def start(self, function: Callable[..., PendingResult], *values: Tensor) -> list[Tensor]:
        number = next(self._numbers)
        finish, is_done = _in_background(function(*values))
        work = _Started(finish, is_done, set(self.sessions), time.monotonic())
        self._started[number] = work
        # While other work is pending, the ranks may be starting in different orders: do not wait.
        while not (self._pending or is_done()) and time.monotonic() < work.time + _INLINE_WAIT:
            _poll_delay(work.time)
        if is_done() or not work.sessions:
            return _arguments(number, [number])
        with self._lock:
            if not self._pending:
                _start_thread(self._release_pending)
            self._pending[number] = work
        return _arguments(number, [])

    def finish(self, number: Tensor) -> list[Tensor]:
        return self._started.pop(int(number[0])).finish()

    def _release_pending(self) -> None:
        is_more = True
        while is_more:
            with self._lock:
                now, pending = time.monotonic(), self._pending
                ends = [n for n, x in pending.items() if x.is_done() or now > x.time + _MAX_SECONDS]
                newest = next(reversed(pending.values()))
                sessions = {session for number in ends for session in pending.pop(number).sessions}
                is_more = bool(pending)
            if not ends:
                _poll_delay(newest.time)
                continue
            # This run must wait for a number too, so it delivers one to itself.
            feeds = dict(zip(self._inputs, _arguments(-ends[0], [-ends[0], *ends]), strict=True))
            for session in sessions:
                with suppress(RuntimeError, tf.errors.CancelledError):  # it has been closed
                    session.run(self._release_op, feeds, _ON_THIS_THREAD)


def _in_background(work: PendingResult) -> tuple[Callable[[], list[Tensor]], Callable[[], bool]]:
    """Return a function that gets the results, and one that tells whether they are ready."""
    if work.operation:
        # With a thread for each, every operation that ended would wake all of those threads.
        operation = work.operation.in_background()
        return work.finish, lambda: operation.done
    future: Future[list[Tensor]] = Future()

    def run() -> None:
        try:
            future.set_result(work.finish())
        except BaseException as error:
            future.set_exception(error)

    _start_thread(run)
    return future.result, future.done


def _poll_delay(since: float) -> None:
    time.sleep(min((time.monotonic() - since) / 20, _MAX_POLL_INTERVAL))


def _start_thread(function: Callable[[], None]) -> None:
    threading.Thread(target=function, name="commlib-session", daemon=True).start()


def _unbatch(number: Tensor, delivered: Tensor, index: Tensor) -> Tensor:
    """Deliver some numbers, and return `[number]` once this op or another has delivered it."""
    with tf.device("/CPU:0"):
        return tf.raw_ops.Unbatch(
            batched_tensor=delivered,
            batch_index=index,
            id=number,
            timeout_micros=_MAX_MICROSECONDS,
            shared_name=_WAITS,
        )


def _arguments(number: int, delivered: list[int]) -> list[Tensor]:
    """Return the arguments of `_unbatch`."""
    index = np.array([(each, i, i + 1) for i, each in enumerate(delivered)], np.int64)
    return [np.int64(number), np.array(delivered, np.int64), index.reshape(-1, 3)]


@functools.cache
def _track_sessions() -> None:
    """TensorFlow does not tell an op which session runs it."""
    _compat.wrap_session_run(_run_tracked)


def _run_tracked(run: Callable[..., Any], session: Any, *args: Any, **kwargs: Any) -> Any:
    waits = getattr(session.graph, _WAITS, None)
    running = waits.sessions if waits else []
    running.append(session)
    try:
        return run(session, *args, **kwargs)
    finally:
        running.remove(session)
