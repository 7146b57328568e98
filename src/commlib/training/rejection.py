"""Telling the other ranks of a call that fails before it is submitted, or they would wait."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from commlib.training import collectives
from commlib.training.negotiator import submissions
from commlib.training.process_sets import ProcessSet, global_process_set

P = ParamSpec("P")
T = TypeVar("T")
Arguments = Mapping[str, Any]


def rejects_on_failure(
    kind: str,
    name_of: Callable[[Arguments], str | None] = lambda arguments: arguments.get("name"),
    catch_up: Callable[[], None] = lambda: None,
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorate an adapter's function, whose first operation is of this `kind`.

    `name_of` finds that operation's name, and `catch_up` submits those that must come before it.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        def reject(args: tuple[Any, ...], kwargs: Arguments, error: BaseException) -> None:
            # Not `bind`, since the error may be that the arguments do not fit.
            given = dict(zip(inspect.signature(function).parameters, args, strict=False), **kwargs)
            process_set = given.get("process_set", global_process_set)
            if isinstance(process_set, ProcessSet):
                catch_up()
                collectives.reject(kind, name_of(given), process_set, error)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            before = submissions.count
            try:
                return function(*args, **kwargs)
            except BaseException as error:
                if submissions.count == before:
                    reject(args, kwargs, error)
                raise

        return call

    return decorate
