"""The error that a program gets when a collective fails in a compiled function."""

import sys
import traceback
from types import FrameType
from typing import Any

import jax

from commlib import _xla_ffi
from commlib.errors import CommError
from commlib.training.callback_errors import tagged


def record(error: BaseException) -> str:
    """Make this the failure of all collectives until `finish_queued`, and return its message."""
    error = tagged(error) if isinstance(error, CommError) else error
    text = "".join(traceback.format_exception_only(error)).rstrip()
    message = text.encode(errors="replace").decode()
    _xla_ffi.set_failure(message)
    return message


def raise_as_runtime_error(caller: FrameType | None, message: str) -> None:
    """Have the frame that called the function get a `JaxRuntimeError`, as on any other path.

    If `jit`'s fast path runs a function on the caller's thread, it reports any failure as a
    `ValueError`. That is compiled code, so only a trace function can replace the exception. This
    one lasts until the frame's next event. `caller` is None on XLA's own threads.
    """
    if caller is None:
        return
    earlier, earlier_in_frame = sys.gettrace(), caller.f_trace

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        sys.settrace(earlier)
        frame.f_trace = earlier_in_frame
        if event == "exception" and argument[0] is ValueError and message in str(argument[1]):
            raise jax.errors.JaxRuntimeError(str(argument[1])) from None
        return earlier_in_frame

    caller.f_trace = trace
    sys.settrace(lambda *_: None)
