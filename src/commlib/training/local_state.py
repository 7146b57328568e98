"""Optimizer state that each rank fills from its own data, such as accumulated gradients.

A broadcast leaves it alone on the ranks that have made as many passes as the root. On any other
rank it belongs to another history, as when only the root has loaded a checkpoint.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

_ATTRIBUTE = "_commlib_local_state"


def declare(counter: Any, variables: Callable[[], Iterable[Any]]) -> None:
    """`counter` is the variable that counts the passes, and `variables()` are the rank's own."""
    setattr(counter, _ATTRIBUTE, variables)


def counters_of(variables: Sequence[Any]) -> dict[int, int]:
    """Map the position of each variable that is the rank's own to the position of its counter."""
    counters = {
        id(own): position
        for position, variable in enumerate(variables)
        for own in getattr(variable, _ATTRIBUTE, tuple)()
    }
    return {i: counters[id(each)] for i, each in enumerate(variables) if id(each) in counters}
