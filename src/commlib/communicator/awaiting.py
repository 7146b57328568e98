"""`await request`. The event loop watches one descriptor, which the core's threads signal."""

import asyncio
import itertools
from contextlib import suppress
from typing import Any

from commlib import _core
from commlib.communicator.backends.requests import watching


class _Waiters:
    """The tasks of one event loop that await a request. It exists only while there are any."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._completions = loop, _core.Completions()
        self._futures: dict[int, asyncio.Future[None]] = {}
        self._keys = itertools.count()
        loop.add_reader(self._completions.fileno(), self._wake)

    async def wait(self, request: Any) -> None:
        key = next(self._keys)
        future = self._futures[key] = self._loop.create_future()
        try:
            with watching(request, self._completions, key):
                await future
        finally:
            del self._futures[key]
            if not self._futures:
                self._loop.remove_reader(self._completions.fileno())
                del _by_loop[self._loop]

    def _wake(self) -> None:
        for key in self._completions.take():
            if (future := self._futures.get(key)) and not future.done():
                future.set_result(None)


_by_loop: dict[asyncio.AbstractEventLoop, _Waiters] = {}


async def outcome(request: Any) -> Any:
    """Return or raise what `request.wait()` does, and let other tasks run meanwhile."""
    try:
        await _end_of(request)
    except asyncio.CancelledError as cancellation:
        if not await _keeps_message(request):
            raise
        _cancel_again(*cancellation.args)
    return request.wait()


async def _end_of(request: Any) -> None:
    if not request.done():
        loop = asyncio.get_running_loop()
        if loop not in _by_loop:
            _by_loop[loop] = _Waiters(loop)
        await _by_loop[loop].wait(request)


async def _keeps_message(request: Any) -> bool:
    """Cancel a receive, which would otherwise take a message that nobody awaits.

    Returns:
        Whether it had been matched with one already. Other calls just go on.
    """
    try:
        request._start_cancel()
    except ValueError:
        return False
    while True:
        with suppress(asyncio.CancelledError):
            await _end_of(request)
            return request.src is not None


def _cancel_again(*message: Any) -> None:
    """Let the task take its message, and deliver its cancellation at its next `await`.

    A timeout around the receive withdraws that cancellation as its block ends.
    """
    task = asyncio.current_task()
    assert task is not None
    requests = task.cancelling()

    def deliver() -> None:
        if 0 < requests <= task.cancelling():
            task.uncancel()  # so that it still counts once
            task.cancel(*message)

    task.get_loop().call_soon(deliver)
