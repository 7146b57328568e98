"""The short forms of `ProcessGroup`'s methods, such as `reduce(tensor, root, op, timeout)`.

PyTorch's binding turns each into the form that takes options, but a method that is written in
Python hides that binding. A short form may pass its second argument where the options would be.
"""

from datetime import timedelta
from typing import Any, NamedTuple


class Options(NamedTuple):
    """Stands for any of PyTorch's classes of options, whose names these are."""

    timeout: timedelta | None = None
    reduceOp: Any = None
    rootRank: int = 0
    rootTensor: int = 0
    asyncOp: bool = True


def one_of(**arguments: Any) -> Any:
    """Return the one that the caller has passed, of an argument's names in each form."""
    found = [value for value in arguments.values() if value is not None]
    if len(found) != 1:
        raise TypeError(f"the call takes exactly one of the arguments {' and '.join(arguments)}")
    return found[0]


def plain(opts: Any, timeout: Any) -> Any:
    """Return the options of a call whose short form ends with `timeout`."""
    if _are_options(opts, timeout) or (opts is None and timeout is None):
        return opts
    return Options(_timeout(one_of(opts=opts, timeout=timeout)))


def reducing(opts: Any, op: Any, timeout: Any) -> Any:
    """Return the options of a call whose short form ends with `op, timeout`."""
    if _are_options(opts, op, timeout):
        return opts
    return Options(_timeout(timeout), op if opts is None else one_of(opts=opts, op=op))


def rooted(opts: Any, root: Any, timeout: Any, op: Any = None) -> Any:
    """Return the options of a call whose short form ends with `root, [op,] timeout`."""
    if _are_options(opts, root, timeout, op):
        return opts
    root = 0 if opts is None and root is None else one_of(opts=opts, root=root)
    return Options(_timeout(timeout), op, root)


def seconds_of(opts: Any) -> float | None:
    """Return a call's own timeout. Where it has none, PyTorch passes a negative one."""
    timeout = getattr(opts, "timeout", None)
    return seconds if timeout and (seconds := timeout.total_seconds()) > 0 else None


def _are_options(opts: Any, *of_short_form: Any) -> bool:
    if not hasattr(opts, "timeout"):
        return False
    if any(each is not None for each in of_short_form):
        raise TypeError("a call that is given options takes its root, op and timeout from them")
    return True


def _timeout(timeout: Any) -> timedelta | None:
    if isinstance(timeout, float):  # which PyTorch's binding takes for seconds
        return timedelta(seconds=timeout)
    if not isinstance(timeout, timedelta | None):
        raise TypeError(f"the timeout must be a timedelta, not {timeout!r}")
    return timeout
