"""Requests for calls on an external back end. They have the methods of `commlib.Request`."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

from commlib import _core
from commlib._util import checks
from commlib.communicator.guards import breaking_on_failure
from commlib.errors import StillPendingError


class _Awaitable:
    def __await__(self) -> Generator[Any, None, Any]:
        from commlib.communicator.awaiting import outcome

        return outcome(self).__await__()


class QueuedRequest(_Awaitable):
    """A call in a CallQueue."""

    src = tag = None  # It is always a collective.

    def __init__(self, name: str, agreement: Any, work: Callable[[], Any]) -> None:
        self._name, self._agreement = name, agreement
        self._work: Callable[[], Any] | None = work
        self._over = threading.Event()
        self._value: Any = None
        self._error: BaseException | None = None
        self.on_end: list[Callable[[], None]] = []

    def run(self) -> None:
        try:
            assert self._work is not None
            self._value = self._work()
        except BaseException as error:
            self._error = error
        self._work = None
        self._over.set()
        for callback in list(self.on_end):
            callback()

    def cancel(self) -> bool:
        raise ValueError(f"only a receive can be cancelled, not {self._name}")

    def done(self) -> bool:
        return self._over.is_set()

    def wait(self, timeout: float | None = None) -> Any:
        if timeout is not None:
            timeout = checks.number("timeout", timeout, at_least=0)
        if not self._over.wait(None if timeout is None else min(timeout, threading.TIMEOUT_MAX)):
            self._agreement.wait(0)  # which names the ranks that have not made the call
            raise StillPendingError(
                f"{self._name} is not done after {timeout:g} s\n"
                "It goes on, and can be waited for again."
            )
        if self._error:
            raise self._error
        return self._value

    _await_device = wait  # The back end's call leaves nothing queued on its device.


class CallQueue:
    """Runs calls one after another, as every back end needs. Its thread ends when it is empty."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: deque[QueuedRequest] = deque()

    def submit(
        self, comm: _core.Communicator, start: Callable[[], QueuedRequest], blocking: bool
    ) -> QueuedRequest:
        """Call `start` under the lock, so that this queue has the core's order of collectives."""
        with self._lock:
            call = start()
            self._calls.append(call)
            is_first = len(self._calls) == 1
        if is_first and blocking:
            is_first = self._run_first()
        if is_first:
            try:
                with breaking_on_failure(comm):
                    threading.Thread(
                        target=self._drain, name="commlib-backend", daemon=True
                    ).start()
            except (RuntimeError, MemoryError):
                self._drain()  # with no thread, later calls would wait behind these for ever
                raise
        return call

    def _run_first(self) -> bool:
        """Return whether another call waits."""
        self._calls[0].run()
        with self._lock:
            self._calls.popleft()
            return bool(self._calls)

    def _drain(self) -> None:
        while self._run_first():
            pass


class StagedRequest(_Awaitable):
    """A call of the core on copies in the host's memory, whose result has yet to go back."""

    def __init__(self, request: Any, finish: Callable[[Any], Any]) -> None:
        self._request = request
        self._finish: Callable[[Any], Any] | None = finish
        self._value: Any = None

    @property
    def src(self) -> int | None:
        source: int | None = self._request.src
        return source

    @property
    def tag(self) -> int | None:
        tag: int | None = self._request.tag
        return tag

    def done(self) -> bool:
        return bool(self._request.done())

    def cancel(self) -> bool:
        return bool(self._request.cancel())

    def wait(self, timeout: float | None = None) -> Any:
        result = self._request.wait(timeout)
        if self._finish:
            self._value, self._finish = self._finish(result), None
        return self._value

    _await_device = wait


@contextmanager
def watching(request: Any, completions: _core.Completions, key: int) -> Iterator[None]:
    """Within the block, `completions` gets `key` once the request, of any kind, has ended."""
    if isinstance(request, QueuedRequest):
        post = functools.partial(completions.post, key)
        request.on_end.append(post)
        if request.done():
            post()
        try:
            yield
        finally:
            request.on_end.remove(post)
        return
    try:
        completions.watch(request._request if isinstance(request, StagedRequest) else request, key)
        yield
    finally:
        completions.unwatch(key)
