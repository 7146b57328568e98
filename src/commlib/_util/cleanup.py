"""Leaving a job: at exit, or in a process that lives on, as a Ray actor does."""

import sys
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


def has_uncaught_exception() -> bool:
    """For an exit handler: return whether an exception has ended the program."""
    # The interpreter leaves an uncaught exception here. An interactive one goes on after it.
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")
