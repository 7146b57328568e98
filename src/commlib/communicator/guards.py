"""Keeps the ranks' collectives in step when Python code fails before or between them.

If one rank skipped a collective, its next call would be matched with the other ranks' current one.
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
        comm._reject(type(error).__name__, False)  # after Ctrl-C, do not wait for the other ranks
        raise


@contextmanager
def breaking_on_failure(comm: _core.Communicator, *harmless: type[BaseException]) -> Iterator[None]:
    """For code between the collectives of one call. A failure breaks the communicator."""
    try:
        yield
    except harmless:
        raise
    except BaseException as error:
        comm._break(
            f"{type(error).__name__} inside a call\nThe communicator is broken: shrink or close it."
        )
        raise
