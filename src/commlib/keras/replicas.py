"""The replica check of a Keras optimizer."""

import copy
from typing import Any

from commlib.errors import DivergenceError
from commlib.training.variable_checks import VariableCheck


class OptimizerCheck(VariableCheck):
    latest_error: DivergenceError | None = None  # of any check

    def compare(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().compare(*args, **kwargs)
        except DivergenceError as error:
            OptimizerCheck.latest_error = copy.copy(error)  # whose traceback holds no weights
            raise


def quoted_in(error: Exception) -> DivergenceError | None:
    """Return the error of a check, if `error` only quotes it."""
    latest = OptimizerCheck.latest_error
    is_whole = isinstance(error, DivergenceError) and bool(error.tensor)
    if latest is None or is_whole or str(latest) not in str(error):
        return None
    return copy.copy(latest)
