"""The decorator of the adapter's collectives."""

from collections.abc import Callable

import keras

from commlib.training import turns
from commlib.training.turns import P, T


def takes_turn(kind: str, name: str | None = None) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """As the engine's, with the back end's errors. `name` is for a function that takes none."""
    if keras.backend.backend() == "tensorflow":
        from commlib.tensorflow.turns import takes_turn

        return takes_turn(kind, name)
    return turns.takes_turn(kind, lambda arguments: arguments.get("name", name))
