"""The decorator of the adapter's collectives."""

from collections.abc import Callable

from commlib.tensorflow.errors import P, T, translating
from commlib.tensorflow.sessions import traced_name
from commlib.training import rejection
from commlib.training.process_sets import global_process_set


def rejects_on_failure(
    kind: str, name: str | None = None
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """The engine's decorator, plus TensorFlow's error types. `name` is the default name."""

    def name_of(arguments: rejection.Arguments) -> str | None:
        process_set = arguments.get("process_set", global_process_set)
        return traced_name(arguments.get("name", name), process_set)

    return lambda function: translating(rejection.rejects_on_failure(kind, name_of)(function))
