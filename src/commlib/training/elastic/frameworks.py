"""The registries through which each adapter supports elastic training, filled on its import."""

from collections.abc import Callable
from typing import Any, NamedTuple

from commlib.communicator import Communicator


class StateHandler(NamedTuple):
    """How to restore one kind of object in place, because other objects refer to it."""

    accepts: Callable[[Any], bool]
    read: Callable[[Any], Any]
    """Returns its content, which is picklable and may share its memory."""
    write: Callable[[Any, Any], object]
    """Takes the object, and a content that it may keep."""
    priority: int = 0
    """Decides between handlers that accept the same object."""


class ProcessGroups(NamedTuple):
    """A framework's own groups of the job's ranks, whose collectives are not negotiated."""

    is_stale: bool
    """Whether they lack some of the ranks from the start."""
    has_raised: Callable[[BaseException], bool]
    """Whether an error is theirs."""
    close: Callable[[], object]
    reopen: Callable[[Communicator], object]
    """A collective. It takes a communicator of all ranks, which it keeps."""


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
# Each takes the state as `run` begins, and returns its framework's groups if the program has any.
group_finders: list[Callable[[Any], ProcessGroups | None]] = []
# What each framework raises when a Python callback in one of its graphs has failed.
callback_error_types: list[type[Exception]] = []


def handler_of(value: Any) -> StateHandler | None:
    accepting = (handler for handler in handlers if handler.accepts(value))
    return max(accepting, key=lambda handler: handler.priority, default=None)


def groups_of(state: Any) -> list[ProcessGroups]:
    return [groups for find in group_finders if (groups := find(state)) is not None]


def drain() -> None:
    for wait in drains:
        wait()
