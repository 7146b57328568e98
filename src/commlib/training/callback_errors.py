"""Keeping an exception that is raised in a callback from a framework's native code.

TensorFlow's executor, XLA and PyTorch's futures drop such an exception, and raise one of their own
that has only its text. So the callback keeps the original here, under a tag that it adds to the
text. Nothing depends on how a message is worded, or on how the framework quotes it.
"""

import hashlib
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from commlib.errors import CommError

T = TypeVar("T")

# The newest first. One run of a graph can fail in several callbacks.
_originals: deque[tuple[str, CommError]] = deque(maxlen=64)


def tagged(error: CommError) -> CommError:
    """Keep `error`, and return a copy with its tag for the callback to raise."""
    # Equal errors share a tag, so that a flood of them cannot push the first one out.
    digest = hashlib.sha256(repr((type(error), error.args)).encode()).hexdigest()
    tag = f"[error id {digest[:8]}]"
    _originals.appendleft((tag, _copy(error, str(error))))
    # On the first line, since a framework may truncate the text.
    first, newline, rest = str(error).partition("\n")
    return _copy(error, f"{first} {tag}{newline}{rest}").with_traceback(error.__traceback__)


def tagging(callback: Callable[..., T]) -> Callable[..., T]:
    """Wrap a callback, so that its `CommError` is `tagged`."""

    def call(*args: Any) -> T:
        try:
            return callback(*args)
        except CommError as error:
            raise tagged(error) from None

    return call


def original_of(text: str) -> CommError | None:
    """Return the exception whose tag is in the message of a framework's error."""
    return next((error for tag, error in list(_originals) if tag in text), None)


def untagged(text: str) -> str:
    """Return a framework's message without its tags, once the original has been restored."""
    for tag, _ in list(_originals):
        text = text.replace(f" {tag}", "")
    return text


def _copy(error: CommError, message: str) -> CommError:
    """The copy has no traceback, which would keep tensors alive."""
    copy = CommError.__new__(type(error), message)
    vars(copy).update(vars(error))
    return copy
