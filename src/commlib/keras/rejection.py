"""The decorator of the adapter's collectives."""

from collections.abc import Callable

import keras

from commlib.training import rejection
from commlib.training.rejection import P, T


def rejects_on_failure(
    kind: str, name: str | None = None
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """The engine's decorator, plus the back end's error types. `name` is the default name."""
    if keras.backend.backend() == "tensorflow":
        from commlib.tensorflow.rejection import rejects_on_failure

        return rejects_on_failure(kind, name)
    return rejection.rejects_on_failure(kind, lambda arguments: arguments.get("name", name))
