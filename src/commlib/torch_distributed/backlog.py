"""A group's asynchronous collectives for which nobody has waited yet."""

import contextlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Sequence

from commlib._util import log
from commlib.errors import CommError, MismatchError
from commlib.torch_distributed.calls import PendingCall


class Backlog:
    """Many calls copy their result into place only when they are waited for.

    As on Gloo, a program may leave that to a later barrier, and may even drop the call's `Work`.
    """

    def __init__(self) -> None:
        self.pending: OrderedDict[PendingCall, None] = OrderedDict()
        self._lock = threading.Lock()  # futures are completed on other threads
        self._failed: PendingCall | None = None  # the first that `advance` found

    def add(self, call: PendingCall) -> None:
        if not call.is_complete:
            with self._lock:
                self.pending[call] = None
            call.on_report, call.earlier = self._forget, self._before

    def advance(self, *, wait: bool) -> None:
        """Complete all the calls, or those that the core has finished, and forget them."""
        while self.pending and (call := self._oldest()):
            if wait:
                call.complete()
            elif not call.done():
                return
            with self._lock:
                self.pending.pop(call, None)
                if call.error is not None and not call.is_reported:
                    self._failed = self._failed or call
                    _warn(call.error)

    def calls(self) -> list[PendingCall]:
        with self._lock:
            return [*filter(None, [self._failed]), *self.pending]

    def drain(self) -> None:
        """Wait for the calls, except those whose wait has already timed out."""
        while (call := self._oldest()) and not call.has_timed_out:
            try:
                call.wait()
            except CommError as error:
                _warn(error)

    def _before(self, call: PendingCall) -> list[PendingCall]:
        with self._lock:
            if call not in self.pending:
                return []
            return list(itertools.takewhile(lambda other: other is not call, self.pending))

    def _forget(self, call: PendingCall) -> None:
        with self._lock:
            self.pending.pop(call, None)
            if self._failed is call:
                self._failed = None

    def _oldest(self) -> PendingCall | None:
        with self._lock:
            return next(iter(self.pending), None)


def complete(calls: Sequence[PendingCall], deadline: float) -> None:
    """Wait for all of them, and raise an error that the program has not been given."""
    for call in calls:
        call.complete(deadline)
    with contextlib.ExitStack() as stack:  # which goes on if one of them raises
        for call in reversed(calls):
            if not call.is_reported:
                stack.callback(call.wait)


def _warn(error: BaseException) -> None:
    # Any other failure breaks the group, and so is not missed.
    if isinstance(error, MismatchError):
        log.logger.warning("a call that nobody waited for failed: %s", error)
