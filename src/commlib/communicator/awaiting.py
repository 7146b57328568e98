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
    if not request.done():
        loop = asyncio.get_running_loop()
        if loop not in _by_loop:
            _by_loop[loop] = _Waiters(loop)
        try:
            await _by_loop[loop].wait(request)
        except asyncio.CancelledError:
            # A receive that nobody awaits would take the next message. Other calls go on.
            with suppress(ValueError):
                request.cancel()
            raise
    return request.wait()
