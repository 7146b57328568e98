"""Calls in progress, which any thread may complete."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from commlib import Request
from commlib.errors import (
    CommError,
    CommTimeoutError,
    MismatchError,
    PeerLostError,
    StillPendingError,
)
from commlib.torch_distributed.steps import Step
from commlib.torch_distributed.tensors import plain_view, shows_abort

if TYPE_CHECKING:
    from commlib.torch_distributed.sequences import CallSequence


class PendingCall:
    """The steps of one `torch.distributed` call. `results` are the tensors that they write.

    `device` is the GPU, if the call runs on one. `number` is a collective's position in `sequence`.
    `timeout` takes the place of the group's. If it is infinite, the group's counts from the start
    of a wait that has no `deadline`. That is a reading of `time.monotonic`.
    """

    def __init__(
        self,
        sequence: "CallSequence",
        steps: Sequence[Step],
        results: list[Tensor],
        device: torch.device | None,
        *,
        number: int = 0,
        blocking: bool = False,
        timeout: float | None = None,
    ) -> None:
        self.results, self.device, self.is_blocking = results, device, blocking
        self.error: BaseException | None = None
        self.source: int | None = None  # of a receive that has ended
        self.is_reported = self.has_timed_out = False
        self.on_report: Callable[[PendingCall], None] | None = None
        # The calls whose results must be in place first, since this one may overwrite them.
        self.earlier: Callable[[PendingCall], list[PendingCall]] = lambda _: []
        self._sequence, self._number, self._timeout = sequence, number, timeout
        self._lock = threading.Lock()
        self._pending: deque[tuple[Step, Request[Any]]] = deque()
        self._queued: list[Request[Any]] = []  # on the GPU, where they can still be aborted
        self._waits_on_host = False
        self._copies: _CopyOrder | None = None
        if device is not None:
            sequence.group.has_used_gpu = True
            is_send = bool(steps) and steps[0].call == "send"
            self._waits_on_host = not (is_send or all(map(shows_abort, results)))
            if not blocking and any(step.finish for step in steps):
                self._copies = _CopyOrder(device, results)
        # A rank that fails in one of several steps may never make the others, and the other
        # ranks' steps would then match its later calls.
        self._has_several_steps = len(steps) > 1
        comm = sequence.comm
        try:
            if timeout:
                comm._set_call_timeout(timeout)
            for step in steps:
                if self._pending:
                    comm._require_last()  # which may fail long before anybody waits for it
                if blocking:
                    result = getattr(comm, step.call)(**step.arguments)
                    if self._waits_on_host:
                        comm._await_device()
                    self._finish(step, result, math.inf)
                else:
                    self._pending.append((step, getattr(comm, f"i{step.call}")(**step.arguments)))
        except BaseException as error:
            self._fail(error)
            self.report()
            raise
        finally:
            if timeout:
                comm._set_call_timeout(None)

    @property
    def is_complete(self) -> bool:
        """Whether nothing is left for the host to do."""
        return not self._pending

    def done(self) -> bool:
        if not all(request.done() for _, request in tuple(self._pending)):
            return False
        try:
            self._advance(deadline=0)
        except StillPendingError:
            return False
        if self.device is None:
            return True
        if not all(request.done() for request in self._queued):
            return False
        self._check(lambda request: request._await_device())
        return self.error is not None or self._copies is None or self._copies.have_ended()

    def wait(self, deadline: float = math.inf, *, on_host: bool = False) -> None:
        """On a GPU it is the current stream that waits for the data, unless `on_host`."""
        if self._pending and self._timeout == deadline == math.inf:
            self._wait_within_group_timeout()
        elif self._pending or (self.device is not None and (on_host or not self.is_blocking)):
            try:
                self._wait(deadline, on_host)
            except StillPendingError:
                self.has_timed_out = True
                raise
        self.report()
        if self.error is not None:
            raise self.error

    def complete(self, deadline: float = math.inf) -> None:
        """Put the results in place, and keep any error for `wait`."""
        self._advance(deadline)

    def report(self) -> None:
        """Note that the program has been given the outcome."""
        self.is_reported = True
        if self.error is not None and breaks_group(self.error):
            self._sequence.group.has_raised = True
        if self.on_report is not None:
            self.on_report(self)

    def _wait(self, deadline: float, on_host: bool) -> None:
        awaited, thread = self._sequence.awaited, threading.get_ident()
        awaited[thread] = self._number if deadline == math.inf else 0
        try:
            has_followed = self._advance(deadline)
        finally:
            awaited.pop(thread, None)
        if self.device is None or self.error is not None:
            return
        if self.is_blocking:  # and so has left no request
            self._sequence.group.await_device(seconds_left(deadline))
        elif on_host:
            self._check(lambda request: request._await_device(seconds_left(deadline)), deadline)
        elif not has_followed:
            self._check(lambda request: request.wait())
        if self._copies and not has_followed:
            self._copies.follow_end()

    def _wait_within_group_timeout(self) -> None:
        try:
            self._advance(time.monotonic() + self._sequence.group.timeout)
        except StillPendingError as pending:
            text = f"timed out: {str(pending).splitlines()[0]}\nThe process group is broken."
            error = CommTimeoutError(f"{text} Its `timeout` sets the limit.", pending.ranks)
            self._sequence.comm._break(text)
            self._advance(math.inf)  # so that the core has let go of the tensor
            self._fail(error)

    def _check(self, wait: Callable[[Request[Any]], object], deadline: float = math.inf) -> None:
        """Wait again for what is on the GPU, which tells whether it has been aborted since."""
        self._acquire(deadline)  # Only one thread at a time may wait for such a request.
        try:
            for request in self._queued if self.error is None else ():
                wait(request)
        except StillPendingError:
            raise
        except CommError as error:
            self._fail(error)
        finally:
            self._lock.release()

    def _advance(self, deadline: float) -> bool:
        """Return whether it was this call that finished all the steps, on the current stream."""
        if self.is_complete:  # though a waiter may yet hold the lock
            return False
        for call in self.earlier(self):
            if not call.is_complete:
                call._finish_steps(deadline)
        return self._finish_steps(deadline)

    def _acquire(self, deadline: float) -> None:
        seconds = seconds_left(deadline)
        limit = -1 if seconds is None else min(seconds, threading.TIMEOUT_MAX)
        if not self._lock.acquire(timeout=limit):
            raise StillPendingError(f"the call is not done after {seconds:.3g} s, and goes on")

    def _finish_steps(self, deadline: float) -> bool:
        self._acquire(deadline)
        try:
            is_first = not self._queued
            while self._pending:
                step, request = self._pending[0]
                try:
                    result = request.wait(seconds_left(deadline))
                    if self._waits_on_host:
                        request._await_device(seconds_left(deadline))
                    self._finish(step, result, deadline)
                except StillPendingError:
                    raise
                except Exception as error:
                    self._fail(error)
                    break
                if step.call == "recv":
                    self.source = request.src
                if self.device is not None:
                    self._queued.append(request)
                if self._copies:
                    self._copies.mark_end(step)
                self._pending.popleft()
            return is_first
        finally:
            self._lock.release()

    def _fail(self, error: BaseException) -> None:
        group = self._sequence.group
        # A rank failure has broken the group already, and `shrink` needs it open.
        if self._has_several_steps and not isinstance(error, PeerLostError):
            with suppress(CommError):  # `error` is the cause
                group.close()
            error.add_note("This was one of several collectives in a call, so the group is closed.")
        group.propagate(error)
        self.error = error
        self._pending.clear()

    def _finish(self, step: Step, result: Tensor, deadline: float) -> None:
        if step.wait is not None:
            step.wait(deadline)
        if step.finish is not None:
            # The waiter may be in another mode than the caller was.
            inference = any(tensor.is_inference() for tensor in self.results)
            with torch.inference_mode(inference), torch.no_grad():
                step.finish(result)


def breaks_group(error: BaseException) -> bool:
    return isinstance(error, CommError) and not isinstance(error, MismatchError)


def seconds_left(deadline: float) -> float | None:
    return None if deadline == math.inf else max(0, deadline - time.monotonic())


class _CopyOrder:
    """Lets any stream wait for the copies that finish a call, whichever stream has them."""

    def __init__(self, device: torch.device, results: list[Tensor]) -> None:
        self.device, self._results = device, results
        self._origin = torch.cuda.current_stream(device)
        self._end = torch.cuda.Event()

    def mark_end(self, step: Step) -> None:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self._end)  # Another stream may have finished the step before.
        self._end.record(stream)
        if stream != self._origin:
            # Or the allocator may give a freed tensor to the caller's stream, which has not waited.
            for value in (*step.arguments.values(), *self._results):
                if isinstance(value, Tensor) and value.is_cuda and not value.is_sparse:
                    plain_view(value).record_stream(stream)

    def follow_end(self) -> None:
        torch.cuda.current_stream(self.device).wait_event(self._end)

    def have_ended(self) -> bool:
        return bool(self._end.query())
