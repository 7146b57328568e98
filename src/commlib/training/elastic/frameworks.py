"""The registries through which each adapter supports elastic training, filled on its import."""

from collections.abc import Callable
from typing import Any, NamedTuple


class StateHandler(NamedTuple):
    """How to restore one kind of object in place, because other objects refer to it."""

    accepts: Callable[[Any], bool]
    read: Callable[[Any], Any]
    """Returns its content, which is picklable and may share its memory."""
    write: Callable[[Any, Any], object]
    """Takes the object, and a content that it may keep."""
    priority: int = 0
    """Decides between handlers that accept the same object."""


def _has_state_dict(value: Any) -> bool:
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods))


handlers = [
    StateHandler(_has_state_dict, lambda x: x.state_dict(), lambda x, y: x.load_state_dict(y), -1)
]
# By exact type, for tensors that pickle slowly or name a device that other ranks do not use.
reducers: dict[type, Callable[[Any], Any]] = {}
# Each waits for the collectives that its framework has queued.
drains: list[Callable[[], None]] = []
# Each drops what its framework has compiled for other ranks.
resets: list[Callable[[], None]] = []
# What each framework raises when a Python callback in one of its graphs has failed.
callback_error_types: list[type[Exception]] = []


def handler_of(value: Any) -> StateHandler | None:
    accepting = (handler for handler in handlers if handler.accepts(value))
    return max(accepting, key=lambda handler: handler.priority, default=None)


def drain() -> None:
    for wait in drains:
        wait()
