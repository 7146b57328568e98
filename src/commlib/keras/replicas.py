"""The replica check of a Keras optimizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from commlib.errors import DivergenceError
from commlib.training.variable_checks import VariableCheck

_deferred: list[list[DivergenceError]] = []


class OptimizerCheck(VariableCheck):
    def compare(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().compare(*args, **kwargs)
        except DivergenceError as error:
            if not _deferred:
                raise
            _deferred[-1].append(error.with_traceback(None))


@contextmanager
def deferring_errors() -> Iterator[list[DivergenceError]]:
    """Have the checks put their errors in a list, on whichever thread they run."""
    _deferred.append([])
    try:
        yield _deferred[-1]
    finally:
        _deferred.pop()
