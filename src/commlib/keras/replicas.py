"""The replica check of a Keras optimizer."""

import copy
from typing import Any

from commlib.errors import DivergenceError
from commlib.training.replicas import ReplicaCheck


class OptimizerCheck(ReplicaCheck):
    """It can pause until a broadcast that follows the first batch, which may be many steps."""

    is_paused = False
    latest_error: DivergenceError | None = None  # of any check

    def count_step(self) -> bool:
        return not self.is_paused and super().count_step()

    def resume(self) -> None:
        """Count that batch as the first step on all ranks, whatever each did before."""
        self.is_paused, self._channel = False, None
        self.count_step()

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
