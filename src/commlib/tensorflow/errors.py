"""Errors that have both commlib's type and the one of TensorFlow's that Horovod raises.

TensorFlow turns an exception in a graph's Python op into an `UnknownError` that only quotes it.
So the op keeps the original, and `UnknownError.__new__` restores its type and attributes.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import tensorflow as tf

from commlib.errors import CommError, MismatchError
from commlib.training.callback_errors import original_of, untagged

P = ParamSpec("P")
T = TypeVar("T")


class _Translated:
    """The first base of a combined type.

    Each error has a type of its own, which holds the original's attributes. So they survive when
    TensorFlow or Keras makes a new error of the type that it has caught.
    """

    _kind: type
    _code: int
    _attributes: dict[str, Any]

    # TensorFlow copies an error with these arguments, and Keras with only a message.
    def __init__(self, node_def: Any, op: Any = None, message: Any = None, *args: Any) -> None:
        if message is None:
            node_def, message = None, node_def
        message = untagged(str(message))
        vars(self).update(self._attributes)
        tf.errors.OpError.__init__(self, node_def, op, message, self._code, *args)
        self.args = (message,)

    def __reduce__(self) -> tuple[Any, ...]:
        """It is unpickled as commlib's type alone, which needs no TensorFlow."""
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return self._kind, self.args, public


def translating(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function, to add TensorFlow's type to its `CommError` or bad argument."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            is_ours = isinstance(error, CommError) or type(error) in (TypeError, ValueError)
            if not is_ours or isinstance(error, _Translated):
                raise
            translated = _combined_type(error, is_from_graph=False)(str(error))
            raise translated.with_traceback(error.__traceback__) from error.__cause__

    return call


def _combined_type(original: Exception, is_from_graph: bool) -> type[Exception]:
    errors, kind = tf.errors, type(original)
    if not issubclass(kind, CommError):
        code, bases = errors.INVALID_ARGUMENT, [errors.InvalidArgumentError]
    elif issubclass(kind, MismatchError):
        code, bases = errors.FAILED_PRECONDITION, [errors.FailedPreconditionError]
        bases += [errors.UnknownError] * is_from_graph
    else:
        code, bases = errors.UNKNOWN, [errors.UnknownError]
    members = {
        "_kind": kind,
        "_code": code,
        "_attributes": dict(vars(original)),
        "__module__": kind.__module__,
    }
    return type(kind.__name__, (_Translated, kind, *bases), members)


def _new_unknown_error(cls: type[Exception], *args: Any, **_: Any) -> Exception:
    if cls is tf.errors.UnknownError and len(args) > 2 and (original := original_of(str(args[2]))):
        cls = _combined_type(original, is_from_graph=True)
    return Exception.__new__(cls, *args)


tf.errors.UnknownError.__new__ = staticmethod(_new_unknown_error)
