"""Sending progress from a worker to the `callbacks` of `RayExecutor.run` and `execute`."""

import pickle
import queue
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from commlib._util.log import logger

__all__ = ["log"]

Callback = Callable[[Any], object]

_send: Callback | None = None


def log(info: Any) -> None:
    """On a worker: have the driver call each callback with `info`. With none, it does nothing.

    Args:
        info: Any value that Ray can serialize.
    """
    if (send := _send) is not None:
        send(info)


@contextmanager
def sending_to(send: Callback | None) -> Iterator[None]:
    global _send
    _send = send
    try:
        yield
    finally:
        _send = None


class CallbackDispatcher:
    """Passes what the workers log to the callbacks, for the length of one call."""

    def __init__(self, callbacks: Iterable[Callback] | None) -> None:
        self.callbacks = list(callbacks or ())
        if not all(map(callable, self.callbacks)):
            raise TypeError(f"callbacks must be a list of functions, not {callbacks!r}")

    def deliver(self, logs: "queue.SimpleQueue[bytes]") -> None:
        for _ in range(logs.qsize()):
            info = pickle.loads(logs.get())
            for callback in self.callbacks:
                try:
                    callback(info)
                except Exception as error:  # A broken progress bar must not end the job.
                    logger.warning("a callback raised %r", error)
