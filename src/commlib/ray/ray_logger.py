"""Sending progress from a worker to the `callbacks` of `RayExecutor.run` and `execute`."""

from collections.abc import Callable, Iterable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from commlib._util.log import logger

__all__ = ["log"]

Callback = Callable[[Any], object]

_log_queue: Any = None


def log(info: Any) -> None:
    """On a worker: have the driver call each callback with `info`. With none, it does nothing.

    Args:
        info: Any value that Ray can serialize.
    """
    if _log_queue is not None:
        # Waiting puts it there before the function's result can reach the driver.
        ray.get(_log_queue.put.remote([info]))


def set_queue(log_queue: Any) -> None:
    global _log_queue
    _log_queue = log_queue


class CommlibLogQueue:
    def __init__(self) -> None:
        self._entries: list[Any] = []

    def put(self, entries: list[Any]) -> None:
        self._entries += entries

    def take(self) -> list[Any]:
        entries, self._entries = self._entries, []
        return entries


class CallbackDispatcher:
    """Passes what the workers log to the callbacks, for the length of one call."""

    def __init__(self, callbacks: Iterable[Callback] | None) -> None:
        self._callbacks = list(callbacks or ())
        if not all(map(callable, self._callbacks)):
            raise TypeError(f"callbacks must be a list of functions, not {callbacks!r}")
        self.log_queue: Any = None
        if self._callbacks:
            # Beside the driver, so that it outlives any other node.
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
            actor = ray.remote(CommlibLogQueue).options(num_cpus=0, scheduling_strategy=here)
            self.log_queue = actor.remote()

    def deliver(self) -> None:
        if self.log_queue is None:
            return
        for info in ray.get(self.log_queue.take.remote()):
            for callback in self._callbacks:
                try:
                    callback(info)
                except Exception as error:  # A broken progress bar must not end the job.
                    logger.warning("a callback raised %r", error)

    def close(self) -> None:
        if self.log_queue is not None:
            ray.kill(self.log_queue)
