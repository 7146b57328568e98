"""Errors that have both commlib's type and the one of TensorFlow's that Horovod raises.

TensorFlow turns an exception in a graph's Python op into an `UnknownError` that only quotes it.
So an op records what it raises, and `UnknownError.__new__` restores the type.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import tensorflow as tf

from commlib.errors import CommError, MismatchError

P = ParamSpec("P")
T = TypeVar("T")


class _Record(NamedTuple):
    """Not the exception itself, whose traceback would keep tensors alive."""

    kind: type
    first_line: str
    attributes: dict[str, Any]


# The newest first. One run of a graph can fail in several ops.
_records: deque[_Record] = deque(maxlen=64)


class _Translated:
    """The first base of each combined type."""

    kind: type
    code: int

    # TensorFlow copies an error with these arguments, and Keras with only a message.
    def __init__(self, node_def: Any, op: Any = None, message: Any = None, *args: Any) -> None:
        if message is None:
            node_def, message = None, node_def
        if (record := _find(message)) and record.kind is self.kind:
            vars(self).update(record.attributes)
        tf.errors.OpError.__init__(self, node_def, op, message, self.code, *args)
        self.args = (message,)

    def __reduce__(self) -> tuple[Any, ...]:
        """It is unpickled as commlib's type alone, which needs no TensorFlow."""
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return self.kind, self.args, public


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
            raise _translated(error) from error.__cause__

    return call


def recording(function: Callable[..., T]) -> Callable[..., T]:
    """Decorate the function of a graph's op, so that the graph's caller gets its `CommError`."""

    def call(*values: Any) -> T:
        try:
            return function(*values)
        except CommError as error:
            first_line = str(error).partition("\n")[0]
            kind = error.kind if isinstance(error, _Translated) else type(error)
            _records.appendleft(_Record(kind, first_line, dict(vars(error))))
            raise

    return call


def _translated(error: Exception) -> Exception:
    kind: type = type(error)
    result = _combined(kind, is_from_graph=False)(str(error))
    vars(result).update(vars(error))
    return result.with_traceback(error.__traceback__)


def _find(message: object) -> _Record | None:
    text = str(message)
    return next((x for x in list(_records) if f"{x.kind.__name__}: {x.first_line}" in text), None)


@functools.cache
def _combined(kind: type, is_from_graph: bool) -> type[Exception]:
    errors = tf.errors
    if not issubclass(kind, CommError):
        code, bases = errors.INVALID_ARGUMENT, [errors.InvalidArgumentError]
    elif issubclass(kind, MismatchError):
        code, bases = errors.FAILED_PRECONDITION, [errors.FailedPreconditionError]
        bases += [errors.UnknownError] * is_from_graph
    else:
        code, bases = errors.UNKNOWN, [errors.UnknownError]
    members = {"kind": kind, "code": code, "__module__": kind.__module__}
    return type(kind.__name__, (_Translated, kind, *bases), members)


def _new_unknown_error(cls: type[Exception], *args: Any, **_: Any) -> Exception:
    if cls is tf.errors.UnknownError and len(args) > 2 and (record := _find(args[2])):
        cls = _combined(record.kind, is_from_graph=True)
    return Exception.__new__(cls, *args)


tf.errors.UnknownError.__new__ = staticmethod(_new_unknown_error)
