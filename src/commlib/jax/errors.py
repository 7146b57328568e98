"""The error that a program gets when a collective fails in a compiled function."""

import sys
import threading
import traceback
from types import FrameType
from typing import Any

import jax

from commlib import _xla_ffi
from commlib.errors import CommError
from commlib.training import basics
from commlib.training.callback_errors import tagged


def record(error: BaseException) -> str:
    """Make this the failure of all collectives until `finish_queued`, and return its message."""
    if not isinstance(error, Exception):
        basics.break_after_interrupt()
    error = tagged(error) if isinstance(error, CommError) else error
    text = "".join(traceback.format_exception_only(error)).rstrip()
    message = text.encode(errors="replace").decode()
    _xla_ffi.set_failure(message)
    return message


def interrupt_in(error: BaseException) -> BaseException | None:
    """Return `error` if a signal handler may have raised it, since it must then keep its type."""
    if threading.get_ident() != threading.main_thread().ident or isinstance(error, CommError):
        return None
    *_, (origin, _) = traceback.walk_tb(error.__traceback__)
    is_ours = origin.f_globals.get("__name__", "").startswith("commlib.")
    return None if is_ours and isinstance(error, Exception) else error


def raise_in(caller: FrameType | None, message: str, interrupt: BaseException | None) -> None:
    """Have the frame that called the function get `interrupt`, or else a `JaxRuntimeError`.

    XLA keeps only a failure's text, and `jit`'s fast path reports it as a `ValueError` if it runs
    the function on the caller's thread. That is compiled code, so only a trace function can replace
    the exception. This one lasts until the frame's next event. `caller` is None on XLA's threads.
    """
    if caller is None:
        return
    earlier, earlier_in_frame = sys.gettrace(), caller.f_trace

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        sys.settrace(earlier)
        frame.f_trace = earlier_in_frame
        if interrupt is not None:
            raise interrupt from None
        if event == "exception" and argument[0] is ValueError and message in str(argument[1]):
            raise jax.errors.JaxRuntimeError(str(argument[1])) from None
        return earlier_in_frame

    caller.f_trace = trace
    sys.settrace(lambda *_: None)
