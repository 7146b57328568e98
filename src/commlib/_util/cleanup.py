"""What must be undone when a process leaves its job but lives on, as a Ray actor does."""

from collections.abc import Callable
from contextlib import suppress

_callbacks: list[Callable[[], None]] = []


def register(callback: Callable[[], None]) -> None:
    """Have every `run` call `callback`. This is how a lower layer reaches a higher one."""
    _callbacks.append(callback)


def run() -> None:
    """Call the callbacks, the latest first. Their errors are dropped, since the job is over."""
    for callback in reversed(_callbacks):
        with suppress(Exception):
            callback()
