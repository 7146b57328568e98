"""Optimizer state that is local to each rank, such as accumulated gradients.

A broadcast skips it on the ranks that have made as many backward passes as the root. On any other
rank it is stale, as when only the root has loaded a checkpoint, and is overwritten.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

_ATTRIBUTE = "_commlib_local_state"


def declare(counter: Any, variables: Callable[[], Iterable[Any]]) -> None:
    """`counter` is the variable that counts the passes, and `variables()` are local."""
    setattr(counter, _ATTRIBUTE, variables)


def counters_of(variables: Sequence[Any]) -> dict[int, int]:
    """Map the position of each local variable to the position of its counter."""
    counters = {
        id(own): position
        for position, variable in enumerate(variables)
        for own in getattr(variable, _ATTRIBUTE, tuple)()
    }
    return {i: counters[id(each)] for i, each in enumerate(variables) if id(each) in counters}
