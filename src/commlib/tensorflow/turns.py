"""The decorator of the adapter's collectives."""

from collections.abc import Callable

from commlib.tensorflow.errors import P, T, translating
from commlib.tensorflow.sessions import traced_name
from commlib.training import turns
from commlib.training.process_sets import global_process_set


def takes_turn(kind: str, name: str | None = None) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """As the engine's, with TensorFlow's errors. `name` is for a function that takes none."""

    def name_of(arguments: turns.Arguments) -> str | None:
        process_set = arguments.get("process_set", global_process_set)
        return traced_name(arguments.get("name", name), process_set)

    return lambda function: translating(turns.takes_turn(kind, name_of)(function))
