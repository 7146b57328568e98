"""Waiting for several requests."""

import itertools
import math
import select
import time
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from commlib import _core
from commlib._util import checks
from commlib.communicator.backends.requests import QueuedRequest, StagedRequest, watching
from commlib.errors import StillPendingError

_LONGEST_POLL = 3600.0
_turns = itertools.count()


def wait_any(requests: Iterable[_core.Request[Any] | None], timeout: float | None = None) -> int:
    """Wait until one of the requests is done.

    A request stays done, so replace it, or put None in its place, before the next call.

    Args:
        requests: Requests of any communicators. Those that are None are skipped.
        timeout: The most seconds to wait. With None, only the requests' own limits apply.

    Returns:
        The index of such a request, whose `wait` gives its result at once. Of one communicator's,
        it is the one that was done first.

    Raises:
        StillPendingError: `timeout` ran out. The requests go on.
        CommError: That request failed, or was cancelled. The error's `index` says which it is.
        TypeError, ValueError: There is no request, or an argument is invalid.
    """
    listed = list(requests)
    index = _core.wait_any(listed, timeout)
    if index is None:
        index = _wait_for_any_kind(listed, timeout)
    try:
        # Or a caller that only reads the buffer would not notice a failure.
        listed[index].wait()  # type: ignore[union-attr]
    except Exception as error:
        error.index = index  # type: ignore[attr-defined]
        raise
    return index


def wait_all(
    requests: Iterable[_core.Request[Any] | None], timeout: float | None = None
) -> list[Any]:
    """Wait until all of the requests are done, even if one of them fails.

    Args:
        requests: Requests of any communicators, or None.
        timeout: The most seconds to wait in all. With None, only the requests' own limits apply.

    Returns:
        What each request's `wait` returns, and None for None.

    Raises:
        StillPendingError: `timeout` ran out. The requests go on.
        CommError: A request failed, or was cancelled. The error's `index` is the lowest such.
        TypeError, ValueError: An argument is invalid.
    """
    listed = _checked(requests)
    end = None if timeout is None else _end_of(timeout)
    results: list[Any] = []
    failure = None
    for index, request in enumerate(listed):
        try:
            left = None if end is None else max(0.0, end - time.monotonic())
            results.append(None if request is None else request.wait(left))
        except StillPendingError as error:
            raise _still_pending(f"request {index} is not done", timeout, error.ranks) from None
        except Exception as error:
            error.index = index  # type: ignore[attr-defined]
            failure = failure or error
    if failure:
        raise failure
    return results


def _checked(requests: Iterable[Any]) -> list[Any]:
    listed = list(requests)
    for each in listed:
        if each is not None and not isinstance(each, (_core.Request, QueuedRequest, StagedRequest)):
            raise TypeError(f"requests must hold only requests and None, not {type(each).__name__}")
    return listed


def _end_of(timeout: float) -> float:
    return time.monotonic() + checks.number("timeout", timeout, at_least=0)


def _still_pending(what: str, timeout: float | None, ranks: list[int]) -> StillPendingError:
    advice = "They go on, and can be waited for again."
    return StillPendingError(f"{what} after {timeout:g} s\n{advice}", ranks)


def _wait_for_any_kind(requests: list[Any], timeout: float | None) -> int:
    """For requests of several communicators or of an external back end, whose threads run them."""
    pending = {i: each for i, each in enumerate(_checked(requests)) if each is not None}
    if not pending:
        raise ValueError("there is no request to wait for")
    end = math.inf if timeout is None else _end_of(timeout)
    completions, poller = _core.Completions(), select.poll()
    poller.register(completions, select.POLLIN)
    with ExitStack() as stack:
        for index, request in pending.items():
            stack.enter_context(watching(request, completions, index))
        while not poller.poll(1000 * min(max(0.0, end - time.monotonic()), _LONGEST_POLL)):
            if time.monotonic() >= end:
                raise _still_pending("no request is done", timeout, [])
    # Their order is not known, and always taking the lowest would starve the others.
    ended = completions.take()
    return ended[next(_turns) % len(ended)]
