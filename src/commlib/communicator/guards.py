"""Keeping the ranks in step when Python code fails on the way to a collective.

A call that lost its turn would leave the rank's next call to pair with the others' last.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from commlib import _core


@contextmanager
def rejecting_on_failure(comm: _core.Communicator, *, wait: bool = True) -> Iterator[None]:
    """For code that comes before a collective. The other ranks get MismatchError."""
    try:
        yield
    except Exception as error:
        comm._reject(ascii(str(error) or type(error).__name__)[1:-1], wait)
        raise
    except BaseException as error:
        comm._reject(type(error).__name__, False)  # Ctrl-C waits for nobody
        raise


@contextmanager
def breaking_on_failure(comm: _core.Communicator, *harmless: type[BaseException]) -> Iterator[None]:
    """For code after which the other ranks expect more of the call."""
    try:
        yield
    except harmless:
        raise
    except BaseException as error:
        comm._break(
            f"{type(error).__name__} inside a call\nThe communicator is broken: shrink or close it."
        )
        raise
